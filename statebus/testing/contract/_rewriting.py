"""The optional method that replaces records, for erasure."""

import anyio
import pytest

from statebus.stores import Append, Rewrite, Store
from statebus.testing.contract._support import (
    ODD_IDS,
    adding,
    listed,
    listening,
    put,
    records,
    until,
)


async def _settled(store: Store) -> None:
    """Pack what there is, if the store can, so that the test meets packed records too."""
    while store.can_pack and await store.pack(0, 100):
        pass


@pytest.mark.anyio
class RewriteContract:
    """Add this beside `StoreContract` if the store can rewrite."""

    async def test_a_rewrite_replaces_records_and_appends(self, store: Store, peer: Store) -> None:
        assert store.can_rewrite
        old = [b"%d" % seq for seq in range(1, 1301)]
        await put(store, adding("s", 0, *old[:1200]), adding("other", 0, *old))
        await _settled(store)
        await put(store, adding("s", 1200, *old[1200:]))
        new = {1: b"", 500: b"\0\xff", 501: b"x" * 5 * 2**20, 1200: b"a", 1201: b"b", 1300: b"c"}
        assert await store.rewrite(adding("s", 1300, b"end"), Rewrite(list(new.items()))) is True
        expected = [*(new.get(seq, record) for seq, record in enumerate(old, 1)), b"end"]
        assert await records(peer, "s") == expected
        assert await records(peer, "other") == old
        await _settled(store)
        assert await records(peer, "s") == expected

    async def test_any_session_id_can_be_rewritten(self, store: Store) -> None:
        await put(store, *(adding(id, 0, b"old") for id in ODD_IDS))
        for id in ODD_IDS:
            assert await store.rewrite(adding(id, 1, b"end"), Rewrite([(1, id.encode())]))
        for id in ODD_IDS:
            assert await records(store, id) == [id.encode(), b"end"]

    async def test_a_rewrite_that_conflicts_changes_nothing(self, store: Store) -> None:
        await put(store, adding("s", 0, b"1", b"2"))
        for append in (adding("s", 1), adding("s", 3), adding("s", 2, log_id="l2"), adding("t", 2)):
            assert await store.rewrite(append, Rewrite([(1, b"new")])) is False
        assert await records(store, "s") == [b"1", b"2"]
        assert await listed(store) == ["s"]

    async def test_a_repeated_rewrite_succeeds_and_does_not_undo_a_later_one(
        self, store: Store
    ) -> None:
        await put(store, adding("s", 0, b"old"))
        first = adding("s", 1, b"2"), Rewrite([(1, b"first")])
        assert await store.rewrite(*first)
        assert await store.rewrite(*first)
        assert await store.rewrite(adding("s", 2, b"3"), Rewrite([(1, b"second")]))
        await _settled(store)
        assert await store.rewrite(*first)
        assert await records(store, "s") == [b"second", b"2", b"3"]

    async def test_a_replaced_record_keeps_its_commit_and_the_checkpoint_stays(
        self, store: Store
    ) -> None:
        one, two = adding("s", 0, b"1"), adding("s", 1, b"2")
        await put(store, one)
        await _settled(store)
        await put(store, two)
        await store.write_checkpoint("s", "log1", b"checkpoint")
        before = await store.read("s", 1, 1)
        assert await store.rewrite(adding("s", 2, b"3"), Rewrite([(1, b"a"), (2, b"b")]))
        after = await store.read("s", 1, 1)
        assert before is not None and after is not None
        assert (after.commit_before, after.commit_last) == (
            before.commit_before,
            before.commit_last,
        )
        await put(store, one)
        await put(store, two)
        assert await records(store, "s") == [b"a", b"b", b"3"]
        assert await store.read_checkpoint("s") == b"checkpoint"

    async def test_a_rewrite_moves_the_session_as_an_append_does(self, store: Store) -> None:
        await put(store, adding("s", 0, labels=["old"]))
        await put(store, adding("t", 0))
        assert await store.rewrite(adding("s", 1, labels=["new"]), Rewrite([(1, b"a")]))
        assert await listed(store) == ["s", "t"]
        assert (await listed(store, "old"), await listed(store, "new")) == ([], ["s"])

    @pytest.mark.parametrize("labels", [(), ("all", "more")])
    async def test_a_quiet_rewrite_keeps_the_time_and_the_place_in_listings(
        self, store: Store, labels: tuple[str, ...]
    ) -> None:
        for id in "abc":
            await put(store, adding(id, 0, labels=["all"]))
        before = [(one.session_id, one.updated_at) for one in await store.sessions(10)]
        await anyio.sleep(0.01)
        for id in "cab":
            append = adding(id, 1, labels=labels)
            append.status = "new"
            assert await store.rewrite(append, Rewrite([(1, b"a")], quiet=True))
        for wanted in ((), ["all"], labels):
            found = await store.sessions(10, None, wanted)
            assert [(one.session_id, one.updated_at) for one in found] == before
            assert [one.seq for one in found] == [2, 2, 2]
        if store.keeps_status:
            found = await store.sessions_by_status("new", 10)
            assert [(one.session_id, one.status) for one in found] == [(id, "new") for id in "cba"]
        await put(store, adding("a", 2))
        assert await listed(store) == ["a", "c", "b"]

    @pytest.mark.parametrize("quiet", [False, True])
    async def test_listeners_hear_of_a_rewrite(
        self, store: Store, peer: Store, quiet: bool
    ) -> None:
        await put(store, adding("s", 0))
        await put(store, adding("t", 0))
        async with listening(peer) as heard:
            heard.clear()
            assert await store.rewrite(adding("s", 1), Rewrite([(1, b"a")], quiet=quiet))
            await until(lambda: {"s", None} & {*heard})

    async def test_one_of_racing_rewrites_and_appends_wins(self, store: Store, peer: Store) -> None:
        await put(store, adding("s", 0, b"old"))
        won: list[list[bytes]] = []

        async def race(racer: Store, append: Append, new: bytes) -> None:
            if new == b"old":
                [stored] = await racer.append([append])
            else:
                stored = await racer.rewrite(append, Rewrite([(1, new)]))
            if stored:
                won.append([new, *append.records])

        async with anyio.create_task_group() as tasks:
            for n, new in enumerate([b"a", b"b", b"old", b"c"]):
                tasks.start_soon(race, (store, peer)[n % 2], adding("s", 1, b"%d" % n), new)
        assert won == [await records(store, "s")]

    async def test_a_rewrite_keeps_subscribers_places(self, store: Store) -> None:
        await put(store, adding("s", 0, b"1", b"2"))
        if store.keeps_subscribers:
            await store.add_subscriber("n", True)
        assert await store.rewrite(adding("s", 2), Rewrite([(1, b"a")], quiet=True))
        if store.keeps_subscribers:
            [place], _ = await store.backlog("n", None, 10)
            assert (place.session_id, place.seq, place.head) == ("s", 2, 3)

    async def test_a_rewrite_unlinks_files_only_if_it_stores(self, store: Store) -> None:
        await put(store, adding("s", 0, b"1"))
        files = ["gone", "shared", "kept"] if store.keeps_files else []
        for file in files:
            await store.write_chunk("s", file, 0, b"data")
        if files:
            await store.link_files("t", ["shared"])
        changes = Rewrite([], [*files[:2], "unknown"])
        assert await store.rewrite(adding("s", 2), changes) is False
        assert [await store.read_chunk("s", file, 0) for file in files] == [b"data"] * len(files)
        assert await store.rewrite(adding("s", 1), changes)
        if files:
            assert [await store.read_chunk("s", file, 0) for file in files] == [None, None, b"data"]
            assert await store.link_files("u", files) == {"shared", "kept"}
