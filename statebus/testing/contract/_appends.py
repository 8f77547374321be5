"""Appending, reading and checkpoints."""

import anyio
import pytest

from statebus.errors import StateBusError
from statebus.stores import Head, Store
from statebus.testing.contract._support import ODD_IDS, adding, listed, put, records


class AppendTests:
    async def test_reading_a_missing_session_creates_nothing(self, store: Store) -> None:
        assert await store.read("s", 0, 10) is None
        assert await store.read_checkpoint("s") is None
        assert await store.describe("s") is None
        assert await store.heads(["s"]) == await store.heads([]) == {}
        assert await listed(store) == []

    async def test_records_come_back_byte_for_byte(self, store: Store) -> None:
        sent = [bytes(range(256)), b"", b"\0", b"12", b"\xff\r\n", bytes(range(256)) * 8192]
        await put(store, adding("s", 0, *sent[:2]))
        await put(store, adding("s", 2, *sent[2:]))
        found = await records(store, "s")
        assert found == sent
        assert {type(record) for record in found} == {bytes}

    @pytest.mark.parametrize(
        ("after", "limit", "seqs"),
        [
            (0, 2, [1, 2]),
            (8, 3, [9, 10, 11]),
            (10, 2**62, [11, 12]),
            (12, 5, []),
            (2**62, 2**62, []),
            (3, 0, []),
        ],
    )
    async def test_a_read_gives_its_range_and_the_head(
        self, store: Store, after: int, limit: int, seqs: list[int]
    ) -> None:
        await put(store, adding("s", 0, *(b"%d" % seq for seq in range(1, 13))), adding("other", 0))
        page = await store.read("s", after, limit)
        assert page is not None
        assert (page.log_id, page.seq) == ("log1", 12)
        assert list(page.records) == [(seq, b"%d" % seq) for seq in seqs]

    @pytest.mark.parametrize(
        ("expected", "log_id"), [(0, "log1"), (1, "log1"), (3, "log1"), (0, "log2"), (2, "log2")]
    )
    async def test_a_conflict_changes_nothing(
        self, store: Store, expected: int, log_id: str
    ) -> None:
        await put(store, adding("s", 0, b"1", b"2", labels=["old"]))
        before = await store.describe("s")
        late = adding("s", expected, b"x", b"y", b"z", log_id=log_id, labels=["new"])
        assert await store.append([late]) == [False]
        assert await records(store, "s") == [b"1", b"2"]
        assert await store.describe("s") == before
        assert await listed(store, "new") == []

    async def test_a_conflict_fails_no_other_append(self, store: Store) -> None:
        await put(store, adding("b", 0))
        batch = [adding("d", 0), adding("b", 0), adding("c", 1), adding("a", 0, b"1", b"2")]
        assert await store.append(batch) == [True, False, False, True]
        heads = await store.heads(["a", "b", "c", "d"])
        assert heads == {"a": Head("log1", 2), "b": Head("log1", 1), "d": Head("log1", 1)}

    async def test_repeating_an_append_stores_nothing(self, store: Store) -> None:
        first, second = adding("s", 0, b"1", b"2", labels=["old"]), adding("s", 2, b"3")
        await put(store, first)
        await put(store, first)
        await put(store, second)
        await put(store, adding("s", 3, b"4", labels=["new"]))
        await put(store, second, adding("other", 0))
        await put(store, first)
        assert await records(store, "s") == [b"1", b"2", b"3", b"4"]
        assert await listed(store, "new") == ["s"]

    async def test_a_repeat_has_the_same_writer_commit_and_log(self, store: Store) -> None:
        one = adding("s", 0)
        await put(store, one)
        assert await store.append([one._replace(writer=one.writer - 1)]) == [False]
        assert await store.append([one._replace(commit_id=one.commit_id - 1)]) == [False]
        assert await store.append([one._replace(log_id="log2")]) == [False]

    async def test_a_large_batch_keeps_each_session_apart(self, store: Store) -> None:
        ids = [f"s{n}" for n in range(1100)]
        await put(store, *(adding(id, 0, id.encode(), b"2", labels=[id]) for id in ids))
        await put(store, adding("s0", 2, *[b"more"] * 9000))
        assert await store.heads(ids[1:]) == dict.fromkeys(ids[1:], Head("log1", 2))
        assert await records(store, "s0") == [b"s0", b"2", *[b"more"] * 9000]
        assert await records(store, "s1099") == [b"s1099", b"2"]
        assert await listed(store, "s777") == ["s777"]

    async def test_reads_at_the_same_time_get_their_own_answers(self, store: Store) -> None:
        async def read(n: int) -> None:
            page = await store.read(f"s{n % 50}", n // 50, 1)
            expected = [(n // 50 + 1, b"%d" % n)] if n < 100 else []
            assert (page and list(page.records)) == (expected if n % 50 < 40 else None)

        await put(store, *(adding(f"s{n}", 0, b"%d" % n, b"%d" % (n + 50)) for n in range(40)))
        async with anyio.create_task_group() as tasks:
            for n in range(150):
                tasks.start_soon(read, n)

    async def test_any_text_is_an_id_of_its_own(self, store: Store) -> None:
        await put(store, *(adding(id, 0, id.encode()) for id in ODD_IDS))
        assert sorted(await listed(store)) == sorted(ODD_IDS)
        assert set(await store.heads(ODD_IDS)) == set(ODD_IDS)
        for id in ODD_IDS:
            assert await records(store, id) == [id.encode()]
            assert await store.lease(id, id, 60)
            assert not await store.lease(id, "other", 60)
        for id in ODD_IDS:
            assert await store.delete(id)

    async def test_a_cancelled_append_is_whole_or_absent(self, store: Store) -> None:
        for n in range(20):
            one = adding(f"s{n}", 0, b"1", b"2")
            with anyio.move_on_after(n / 10_000):
                await store.append([one])
                await store.read(one.session_id, 0, 10)
            page = await store.read(one.session_id, 0, 10)
            assert page is None or list(page.records) == [(1, b"1"), (2, b"2")]
            await put(store, one)
            assert await records(store, one.session_id) == [b"1", b"2"]

    async def test_a_checkpoint_is_replaced_and_belongs_to_its_log(self, store: Store) -> None:
        await store.write_checkpoint("s", "log1", b"early")
        await put(store, adding("s", 0))
        assert await store.read_checkpoint("s") is None
        await store.write_checkpoint("s", "log1", b"first")
        await store.write_checkpoint("s", "log1", b"\0\xffsecond")
        await store.write_checkpoint("s", "log2", b"stray")
        assert await store.read_checkpoint("s") == b"\0\xffsecond"

    async def test_closing_twice_is_harmless(self, store: Store) -> None:
        await store.close()
        await store.close()
        try:
            assert await store.read("s", 0, 1) is None
        except StateBusError:
            return
