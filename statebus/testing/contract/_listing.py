"""Listing, deletion and expiry."""

import time

import anyio
import pytest

from statebus.errors import InvalidValueError
from statebus.stores import Store
from statebus.testing.contract._support import CREATED_AT, adding, listed, put, records


class ListingTests:
    async def test_a_listing_describes_its_session(self, store: Store) -> None:
        await put(store, adding("s", 0, b"1", b"2"))
        await put(store, adding("s", 2)._replace(created_at=5.0))
        [found] = await store.sessions(5)
        assert found == await store.describe("s")
        assert found[:4] == ("s", "log1", 3, CREATED_AT)
        assert found.metadata is None
        assert abs(found.updated_at - time.time()) < 300

    async def test_metadata_and_labels_stay_until_replaced(self, store: Store) -> None:
        await put(store, adding("s", 0, labels=["a", "b", "a"]))
        await put(store, adding("s", 1))
        assert [one.metadata for one in await store.sessions(5, labels=["a"])] == [b"a,b,a"]
        await put(store, adding("s", 2, labels=["b", "c"]))
        assert [await listed(store, label) for label in "abc"] == [[], ["s"], ["s"]]
        await put(store, adding("s", 3)._replace(metadata=b""))
        assert [one.metadata for one in await store.sessions(5)] == [b""]
        assert await listed(store, "b") == []

    async def test_the_most_recently_appended_to_comes_first(self, store: Store) -> None:
        for id in "abc":
            await put(store, adding(id, 0, labels=["all"]))
        await put(store, adding("a", 1))
        await store.write_checkpoint("b", "log1", b"not an append")
        await store.lease("b", "nor this", 60)
        assert await listed(store) == await listed(store, "all") == ["a", "c", "b"]

    async def test_a_session_needs_every_label_that_is_asked_for(self, store: Store) -> None:
        for id, labels in {"x": ["a"], "y": ["a", "b"], "z": ["b", "ab", "A"]}.items():
            await put(store, adding(id, 0, labels=labels))
        assert await listed(store, "a") == ["y", "x"]
        assert await listed(store, "b", "a") == await listed(store, "a", "b", "a") == ["y"]
        assert await listed(store, "a", "unknown") == []

    @pytest.mark.parametrize("labels", [(), ("m2",), ("m2", "m3")])
    async def test_pages_of_one_batch_repeat_and_lose_nothing(
        self, store: Store, labels: tuple[str, ...]
    ) -> None:
        batch = [
            adding(f"s{n}", 0, labels=[f"m{m}" for m in (2, 3) if n % m == 0]) for n in range(400)
        ]
        await put(store, *batch)
        seen: list[str] = []
        page = await store.sessions(30, None, labels)
        while page:
            assert len(page) <= 30
            seen += [one.session_id for one in page]
            page = await store.sessions(30, page[-1].position, labels)
        assert seen == await listed(store, *labels)
        assert sorted(seen) == sorted(a.session_id for a in batch if set(labels) <= set(a.labels))

    @pytest.mark.parametrize("position", ["", "' OR 1 --", "²", "9" * 5000], ids=range(4))
    async def test_a_garbled_position_is_refused(self, store: Store, position: str) -> None:
        with pytest.raises(InvalidValueError):
            await store.sessions(5, position)


class RemovalTests:
    async def test_a_deleted_session_leaves_nothing_to_its_successor(self, store: Store) -> None:
        await put(store, adding("kept", 0, b"kept", labels=["a"]))
        await put(store, adding("s", 0, b"1", b"2", labels=["a"]))
        await store.write_checkpoint("s", "log1", b"old")
        await store.lease("s", "old", 60)
        assert await store.delete("s")
        assert not await store.delete("s")
        assert await store.read("s", 0, 5) is None
        assert await store.append([adding("s", 2)]) == [False]

        await put(store, adding("s", 0, b"new", log_id="log2"))
        assert await records(store, "s") == [b"new"]
        assert await store.read_checkpoint("s") is None
        assert await store.lease("s", "new", 60)
        assert [one.metadata for one in await store.sessions(5)] == [None, b"a"]
        assert await listed(store, "a") == ["kept"]
        assert await records(store, "kept") == [b"kept"]

    async def test_deleting_a_missing_session_ends_its_lease(self, store: Store) -> None:
        await store.lease("s", "old", 60)
        assert not await store.delete("s")
        assert await store.lease("s", "new", 60)

    async def test_only_idle_sessions_expire(self, store: Store) -> None:
        await put(store, adding("idle", 0), adding("busy", 0))
        assert await store.expire(3600, 10) == []
        await anyio.sleep(0.4)
        started = time.monotonic()
        await put(store, adding("busy", 1))
        expired = await store.expire(0.35, 10)
        assert "idle" in expired
        assert "busy" not in expired or time.monotonic() - started > 0.35
        assert await store.read("idle", 0, 1) is None

    async def test_expiry_keeps_to_its_limit_and_spares_live_leases(self, store: Store) -> None:
        for id in ("held", "lapsed", "a", "b"):
            await put(store, adding(id, 0))
        await store.lease("held", "owner", 60)
        await store.lease("lapsed", "owner", 0.01)
        await anyio.sleep(0.05)
        first, second = await store.expire(0, 1), await store.expire(0, 10)
        assert len(first) == 1
        assert sorted(first + second) == ["a", "b", "lapsed"]
        assert await listed(store) == ["held"]
