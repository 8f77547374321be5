"""The optional parts of appending and reading: commit ids, reservations and bounded pages."""

import anyio
import pytest

from statebus.stores import Append, Store
from statebus.testing.contract._support import PATIENCE, adding, put, records


def _after(earlier: Append, *sent: bytes) -> Append:
    append = adding(earlier.session_id, earlier.expected + len(earlier.records), *sent)
    append.commit_before = earlier.commit_id
    return append


def _by(writer: int, expected: int, reserve: float = 0, session_id: str = "s") -> Append:
    append = adding(session_id, expected)._replace(writer=writer)
    append.reserve = reserve
    return append


@pytest.mark.anyio
class PositionContract:
    """Add this beside `StoreContract` if the store heeds the optional attributes of `Append`."""

    async def test_an_append_must_follow_the_commit_that_it_names(self, store: Store) -> None:
        first, lost = adding("s", 0, b"1", b"2"), adding("s", 0, b"1", b"other")
        await put(store, first)
        assert await store.append([_after(lost), adding("other", 0)]) == [False, True]
        assert await store.append([_after(lost)]) == [False]
        second = _after(first, b"3")
        await put(store, second)
        assert await store.append([_after(second._replace(commit_id=7))]) == [False]
        await put(store, _after(second, b"4"))
        await put(store, second)
        assert await records(store, "s") == [b"1", b"2", b"3", b"4"]

    async def test_a_page_names_the_commits_at_its_ends(self, store: Store) -> None:
        one, two = adding("s", 0, b"1", b"2"), adding("s", 2, b"3")
        await put(store, one)
        await put(store, two)
        first, second = one.commit_id, two.commit_id
        for after, limit, expected in [
            (0, 1, (None, first)),
            (0, 9, (None, second)),
            (1, 1, (first, first)),
            (2, 9, (first, second)),
            (2, 0, (first, None)),
            (3, 9, (second, None)),
            (4, 9, (None, None)),
        ]:
            page = await store.read("s", after, limit)
            assert page is not None
            copy = page._replace(records=[])
            assert (copy.commit_before, copy.commit_last) == expected

    async def test_a_page_of_large_records_ends_early(self, store: Store) -> None:
        sent = [bytes([n]) * 3 * 2**20 for n in range(7)] + [b"x" * 9 * 2**20, b"last"]
        appends = [adding("s", n, record) for n, record in enumerate(sent)]
        for append in appends:
            await put(store, append)
        page = await store.read("s", 0, 100)
        assert page is not None
        assert page.seq == 9 and 1 <= len(page.records) <= 5
        assert page.commit_last == appends[len(page.records) - 1].commit_id
        assert await records(store, "s") == sent

    async def test_the_loser_of_a_race_can_reserve_the_session(
        self, store: Store, peer: Store
    ) -> None:
        stored = _by(1, 0)
        await put(store, stored)
        before = await store.describe("s")
        assert await peer.append([_by(2, 0, reserve=60)]) == [False]
        assert await peer.append([_by(3, 0, reserve=60)]) == [False]
        assert await store.append([_by(1, 1)]) == [None]
        assert await store.append([_by(3, 1), _by(3, 0, session_id="other")]) == [None, True]
        assert await store.describe("s") == before
        await put(store, stored)
        await put(peer, _by(2, 1))
        await put(store, _by(1, 2))

    async def test_only_a_lost_race_reserves(self, store: Store) -> None:
        await put(store, _by(2, 0, reserve=60))
        await put(store, _by(1, 1))
        assert await store.append([_by(2, 0)]) == [False]
        assert await store.append([_by(2, 5, reserve=60)]) == [False]
        assert await store.append([_by(2, 0, reserve=60)._replace(log_id="log2")]) == [False]
        await put(store, _by(1, 2))

    async def test_a_reservation_runs_out_and_ends_with_its_session(self, store: Store) -> None:
        await put(store, _by(1, 0))
        assert await store.append([_by(2, 0, reserve=0.2)]) == [False]
        with anyio.fail_after(PATIENCE):
            while await store.append([_by(1, 1)]) != [True]:
                await anyio.sleep(0.02)
        assert await store.append([_by(2, 0, reserve=60)]) == [False]
        assert await store.delete("s")
        await put(store, _by(1, 0))
        await put(store, _by(1, 1))
