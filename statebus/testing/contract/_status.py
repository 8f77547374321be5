"""The optional methods that keep each session's status."""

from collections.abc import Sequence

import pytest

from statebus.errors import InvalidValueError
from statebus.stores import Append, Head, Store
from statebus.testing.contract._support import ODD_IDS, adding, listed, put


def _adding(id: str, expected: int, status: str | None, labels: Sequence[str] = ()) -> Append:
    append = adding(id, expected, labels=labels)
    append.status = status
    return append


async def _statuses(store: Store) -> dict[str, str | None]:
    return {one.session_id: one.status for one in await store.sessions(1000)}


async def _having(store: Store, status: str, *labels: str) -> list[tuple[str, str | None]]:
    found = await store.sessions_by_status(status, 1000, None, labels)
    return [(one.session_id, one.status) for one in found]


@pytest.mark.anyio
class StatusContract:
    """Add this beside `StoreContract` if the store keeps statuses."""

    async def test_each_append_replaces_the_status(self, store: Store, peer: Store) -> None:
        assert store.keeps_status
        for seq, status in enumerate(["a", "a", "b", None, None, "a"]):
            await put(store, _adding("s", seq, status))
            found = await peer.describe("s")
            assert found is not None and found.status == status
            assert await _statuses(peer) == {"s": status}
            assert await _having(peer, "b") == ([] if status == "a" else [("s", status)])

    async def test_a_batch_gives_each_session_its_own_status(self, store: Store) -> None:
        await put(store, _adding("s", 0, "a"), _adding("t", 0, "b"), _adding("u", 0, None))
        await put(store, _adding("s", 1, None), _adding("t", 1, "a"), _adding("u", 1, "b"))
        assert await _statuses(store) == {"s": None, "t": "a", "u": "b"}

    async def test_an_append_that_stores_nothing_leaves_the_status(self, store: Store) -> None:
        first = _adding("s", 0, "a")
        await put(store, first)
        await put(store, _adding("s", 1, "b"))
        assert await store.append([first]) == [True]
        assert await store.append([_adding("s", 1, "c")]) == [False]
        assert await _statuses(store) == {"s": "b"}

    @pytest.mark.parametrize("labels", [(), ("m2",), ("m2", "m5"), ("m100",)])
    async def test_pages_by_status_hold_the_unknown_too_in_listing_order(
        self, store: Store, labels: tuple[str, ...]
    ) -> None:
        statuses = {f"s{n}": ("a", "b", None)[n % 3] for n in range(300)}
        marks = {f"s{n}": [f"m{m}" for m in (2, 5, 100) if n % m == 0] for n in range(300)}
        await put(store, *(_adding(id, 0, "b", marks[id]) for id in statuses))
        await put(store, *(_adding(id, 1, statuses[id]) for id in reversed(statuses)))
        seen = []
        page = await store.sessions_by_status("a", 7, None, labels)
        while page:
            assert len(page) <= 7
            seen += page
            page = await store.sessions_by_status("a", 7, page[-1].position, labels)
        everything = await store.sessions(1000, None, labels)
        assert seen == [one for one in everything if statuses[one.session_id] != "b"]
        assert [one.status for one in seen] == [statuses[one.session_id] for one in seen]
        with pytest.raises(InvalidValueError):
            await store.sessions_by_status("a", 5, "' OR 1 --")

    async def test_a_missing_status_is_recorded_only_at_the_same_head(self, store: Store) -> None:
        heads = {"grown": Head("log1", 1), "other": Head("log2", 1), "known": Head("log1", 1)}
        heads |= {id: Head("log1", 1) for id in (*ODD_IDS, "absent")}
        for id in (*ODD_IDS, "grown", "other"):
            await put(store, _adding(id, 0, None, ["all"]))
        await put(store, _adding("grown", 1, None), _adding("known", 0, "k"))
        before = await store.sessions(1000)
        await store.record_status([(id, head, "x") for id, head in heads.items()])
        await store.record_status([])
        assert await store.sessions(1000) == before
        unknown = {"grown": None, "other": None}
        assert await _statuses(store) == {**dict.fromkeys(ODD_IDS, "x"), **unknown, "known": "k"}
        assert dict(await _having(store, "k")) == {**unknown, "known": "k"}
        assert [id for id, _ in await _having(store, "x", "all")] == await listed(store, "all")

    async def test_a_removed_session_leaves_no_status(self, store: Store) -> None:
        await put(store, _adding("s", 0, "a"), _adding("t", 0, "a"), _adding("u", 0, None))
        await store.delete("s")
        assert sorted(await store.expire(0, 5)) == ["t", "u"]
        assert await _having(store, "a") == []
        await put(store, _adding("s", 0, "b"))
        assert await _having(store, "a") == []
