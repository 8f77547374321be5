"""The optional methods that compress old records."""

import random
from typing import Any

import anyio
import pytest

from statebus.stores import Append, Rewrite, Store
from statebus.testing.contract._support import ODD_IDS, adding, listed, put, records


async def _pack(store: Store) -> int:
    await anyio.sleep(0.01)
    total = 0
    while count := await store.pack(0, 100):
        total += count
    return total


async def _grow(store: Store, *sizes: int, start: int = 0) -> list[Append]:
    """Append that many records in each commit, by turns as two writers."""
    appends = []
    for n, size in enumerate(sizes):
        new = [b"record %d" % seq for seq in range(start + 1, start + size + 1)]
        appends.append(adding("s", start, *new)._replace(writer=(0, 2**47 - 1)[n % 2]))
        await put(store, appends[-1])
        start += size
    return appends


async def _pages(store: Store, *afters: int) -> list[Any]:
    pages = [await store.read("s", after, limit) for after in afters for limit in (1, 2, 600)]
    return [
        page and (*page[:2], [*page[2]], page.commit_before, page.commit_last) for page in pages
    ]


@pytest.mark.anyio
class PackContract:
    """Add this beside `StoreContract` if the store packs."""

    async def test_pages_are_the_same_after_each_packing(self, store: Store, peer: Store) -> None:
        assert store.can_pack
        afters, head = (0, 1, 2, 3, 5, 6, 498, 499, 500, 501, 1000, 1205, 1206, 1207, 2**40), 0
        for sizes in [(1,), (2, 3), (493, 1, 1, 700), (5,), (1,)]:
            await _grow(store, *sizes, start=head)
            head += sum(sizes)
            before = await _pages(peer, *afters, head - 1, head)
            await _pack(store)
            assert await _pages(peer, *afters, head - 1, head) == before
        assert await records(peer, "s") == [b"record %d" % seq for seq in range(1, head + 1)]

    async def test_any_bytes_under_any_id_are_kept(self, store: Store) -> None:
        noise = random.Random(0).randbytes(50_000)
        sent = [b"", b"\0", b"00000000", bytes(range(256)), noise, noise + b"!", b"last"]
        await put(store, *(adding(id, 0, id.encode(), *sent) for id in ODD_IDS))
        assert await _pack(store) == len(ODD_IDS)
        for id in ODD_IDS:
            assert await records(store, id) == [id.encode(), *sent]

    async def test_a_page_of_large_packed_records_ends_early(self, store: Store) -> None:
        sent = [bytes([n]) * 2**20 * (5 if n == 3 else 1) for n in range(20)]
        await put(store, adding("s", 0, *sent))
        before = await _pages(store, 0, 4)
        await _pack(store)
        assert await _pages(store, 0, 4) == before
        assert await records(store, "s") == sent

    async def test_appends_are_judged_as_before(self, store: Store) -> None:
        appends = await _grow(store, 1, 499, 1, 3, 1)
        assert await _pack(store) == 1
        for append in appends:
            assert await store.append([append]) == [True]
            assert await store.append([append._replace(commit_id=7)]) == [False]
            assert await store.append([append._replace(writer=7)]) == [False]
        page = await store.read("s", 505, 1)
        assert page is not None
        following = adding("s", 505)
        if page.commit_before is not None:
            following.commit_before = 7
            assert await store.append([following]) == [False]
            following.commit_before = appends[-1].commit_id
        await put(store, following)
        assert len(await records(store, "s")) == 506

    async def test_nothing_else_shows_a_difference(self, store: Store) -> None:
        async def everything() -> list[object]:
            found = [*await store.sessions(10), *await store.sessions(10, None, ["all"])]
            places = store.keeps_subscribers and await store.progress("n", ["s", "t"])
            rest = await store.heads(["s", "t"]), await store.read_checkpoint("s"), places
            return [found, [one.status for one in found], rest]

        for id in "st":
            append = adding(id, 0, b"1", b"2", b"3", labels=["all"])
            append.status = "idle"
            await put(store, append)
            if store.keeps_subscribers:
                await store.add_subscriber("n", True)
        await store.write_checkpoint("s", "log1", b"checkpoint")
        before = await everything()
        assert await _pack(store) == 2
        assert await everything() == before
        await store.reclaim()
        assert await everything() == before
        assert await records(store, "s") == [b"1", b"2", b"3"]

    async def test_only_idle_or_long_logs_are_due_and_only_so_many(self, store: Store) -> None:
        await put(store, *(adding(id, 0, b"1", b"2", b"3") for id in "abc"))
        assert await store.pack(3600, 10) == 0
        await put(store, adding("long", 0, *[b"record"] * 5000))
        assert await store.pack(3600, 10) == 1
        while await store.pack(3600, 10):
            pass
        await anyio.sleep(0.01)
        assert await store.pack(0, 2) == 2
        assert await _pack(store) >= 1
        await put(store, adding("a", 3, b"4", b"5", b"6"))
        assert await _pack(store) == 1

    @pytest.mark.parametrize("how", ["delete", "expire"])
    async def test_a_removed_session_leaves_no_pack(self, store: Store, how: str) -> None:
        await _grow(store, 600)
        await _pack(store)
        assert await (store.delete("s") if how == "delete" else store.expire(0, 10))
        assert await _pack(store) == 0
        assert await store.read("s", 0, 10) is None
        await put(store, adding("s", 0, b"a", b"b", b"c", log_id="log2"))
        assert await records(store, "s") == [b"a", b"b", b"c"]
        assert await _pack(store) == 1
        assert await records(store, "s") == [b"a", b"b", b"c"]
        assert await listed(store) == ["s"]

    async def test_packing_races_writing_rewriting_and_deleting(
        self, store: Store, peer: Store
    ) -> None:
        async def keep_packing(packer: Store) -> None:
            while True:
                await packer.pack(0, 10)
                await anyio.sleep(0.001)

        async with anyio.create_task_group() as tasks:
            for packer in (store, peer):
                tasks.start_soon(keep_packing, packer)
            log: list[bytes] = []
            for step in range(60):
                new = [b"%d.%d" % (step, n) for n in range(40)]
                append = adding("s", len(log), *new)
                if log and step % 3 == 0 and store.can_rewrite:
                    log[0] = log[-2] = b"rewritten %d" % step
                    changes = Rewrite([(1, log[0]), (len(log) - 1, log[0])])
                    while (stored := await store.rewrite(append, changes)) is None:
                        pass
                else:
                    while (stored := (await store.append([append]))[0]) is None:
                        pass
                assert stored
                log += new
                assert await records(peer, "s") == log
                if step % 20 == 19:
                    assert await store.delete("s")
                    log = []
            tasks.cancel_scope.cancel()
