"""The optional methods that keep durable subscribers' places."""

import anyio
import pytest

from statebus.stores import Progress, Store
from statebus.testing.contract._support import ODD_IDS, PATIENCE, adding, put


async def _backlog(store: Store, name: str = "n", limit: int = 1000) -> set[Progress]:
    found, after = await store.backlog(name, None, limit)
    while after is not None:
        more, after = await store.backlog(name, after, limit)
        found += more
    return set(found)


async def _move(store: Store, session_id: str, seq: int, parked: str | None = None) -> None:
    (old,) = [row for row in await store.progress("n", [session_id]) if not row.removal]
    assert await store.advance("n", [(old, old._replace(seq=seq, parked=parked))]) == [True]


@pytest.mark.anyio
class SubscriberContract:
    """Add this beside `StoreContract` if the store keeps subscribers."""

    async def test_a_new_name_starts_at_the_beginning_or_at_the_heads(self, store: Store) -> None:
        assert store.keeps_subscribers
        await put(store, adding("s", 0, b"1", b"2"))
        await store.add_subscriber("n", False)
        await store.add_subscriber("now", True)
        await put(store, adding("s", 2), adding("t", 0))
        await store.add_subscriber("n", True)
        await store.add_subscriber("now", True)
        new = Progress("t", "log1", 0, 1)
        assert await _backlog(store) == {Progress("s", "log1", 0, 3), new}
        assert await _backlog(store, "now") == {Progress("s", "log1", 2, 3), new}
        assert set(await store.subscribers()) == {"n", "now"}

    async def test_a_name_that_was_removed_is_as_one_never_added(self, store: Store) -> None:
        await store.add_subscriber("n", False)
        await put(store, adding("s", 0), adding("gone", 0))
        await _move(store, "s", 1)
        await store.attend("n", "w", 60)
        await store.delete("gone")
        assert [await store.remove_subscriber("n") for _ in range(2)] == [True, False]
        row = Progress("s", "log1", 0, 1)
        assert await store.advance("n", [(row, row._replace(seq=1))]) == [False]
        assert (await store.attend("n", "w", 60), await store.subscribers()) == (None, {})
        assert await store.progress("n", ["s"]) == await store.removals("n", 0, 9) == []
        assert await _backlog(store) == set()
        await store.add_subscriber("n", False)
        assert await store.progress("n", ["s", "gone"]) == [row]
        assert list((await store.subscribers())["n"].workers) == []

    async def test_a_place_moves_only_from_where_it_is(self, store: Store, peer: Store) -> None:
        await store.add_subscriber("n", False)
        await put(store, adding("s", 0, b"1", b"2", b"3"), adding("t", 0))
        s, t = Progress("s", "log1", 0, 3), Progress("t", "log1", 0, 1)
        parked = s._replace(seq=2, parked='It\'s "bad"\n海獭')
        assert await store.advance("n", [(s, parked), (t, t._replace(seq=1))]) == [True, True]
        assert await _backlog(peer) == {parked}
        for stale in (s, s._replace(seq=2), parked._replace(log_id="log2")):
            assert await peer.advance("n", [(stale, s._replace(seq=3))]) == [False]
        assert await peer.advance("n", [(parked._replace(head=1), s)]) == [True]
        assert await store.advance("n", [(s, s._replace(seq=1))]) == [True]
        assert await store.progress("n", ["s", "absent"]) == [s._replace(seq=1)]

    async def test_a_scan_misses_no_session_that_moves_meanwhile(self, store: Store) -> None:
        ids = [*ODD_IDS, *(f"s{n}" for n in range(200))]
        await store.add_subscriber("n", False)
        await put(store, *(adding(id, 0) for id in ids))
        found, after = await store.backlog("n", None, 20)
        assert len(found) < 150
        await put(store, *(adding(id, 1) for id in reversed(ids)))
        while after is not None:
            more, after = await store.backlog("n", after, 20)
            found += more
        assert {row.session_id for row in found} == set(ids)

    async def test_deletion_leaves_each_name_a_removal(self, store: Store) -> None:
        for name in ("n", *ODD_IDS):
            await store.add_subscriber(name, False)
        await put(store, adding("s", 0, b"1", b"2", b"3"))
        await _move(store, "s", 1, "failed")
        (old,) = await store.progress("n", ["s"])
        await store.delete("s")
        await store.delete("s")
        assert await store.advance("n", [(old, old._replace(seq=2))]) == [False]
        await put(store, adding("s", 0))
        await store.delete("s")
        await put(store, adding("s", 0, log_id="log2"))
        first, second = await store.removals("n", 0, 9)
        assert first == Progress("s", "log1", 1, 3, None, "deleted", first.removal)
        assert second[:6] == ("s", "log1", 0, 1, None, "deleted")
        assert await store.removals("n", first.removal, 9) == [second]
        assert await store.removals("n", 0, 1) == [first]
        assert set(await store.progress("n", ["s"])) == {first, second, Progress("s", "log2", 0, 1)}
        parked = first._replace(parked="failed")
        assert await store.advance("n", [(first, parked), (second, None)]) == [True, True]
        assert await store.advance("n", [(first, None), (second, None)]) == [False, False]
        assert await store.removals("n", 0, 9) == [parked]
        for name in ODD_IDS:
            assert [row.head for row in await store.removals(name, 0, 9)] == [3, 1]

    async def test_expiry_gives_a_subscriber_that_is_behind_more_time(self, store: Store) -> None:
        await store.add_subscriber("n", False)
        for id in ("behind", "done"):
            await put(store, adding(id, 0))
        await _move(store, "done", 1)
        assert await store.expire(0, 1) == ["done"]
        with anyio.fail_after(PATIENCE):
            while not await store.expire(0, 1):
                await anyio.sleep(0.25)
        found = [(row.session_id, row.seq, row.removed) for row in await store.removals("n", 0, 9)]
        assert found == [("done", 1, "expired"), ("behind", 0, "expired")]

    async def test_workers_attend_for_a_time_and_see_revisions(
        self, store: Store, peer: Store
    ) -> None:
        await store.add_subscriber("n", False)
        await store.attend("n", "brief", 0.05)
        await store.attend("n", "leaves", 60)
        await store.attend("n", "stays", 60)
        await anyio.sleep(0.1)
        assert 0.05 < (await peer.subscribers())["n"].idle < PATIENCE
        before = await peer.attend("n", "leaves", 0)
        await store.advance("n", [])
        await store.advance("n", [], True)
        after = await peer.attend("n", "stays", 60)
        assert before is not None and after is not None
        assert list(before.workers) == list(after.workers) == ["stays"]
        assert after.revision == before.revision + 1
