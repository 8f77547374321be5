"""The optional methods that keep attachments."""

import anyio
import pytest

from statebus.stores import Store
from statebus.testing.contract._support import ODD_IDS, adding, listed, put

#: Seconds that a link is left to age, and an age that no link in a test reaches.
_WHILE, _AGES = 0.02, 3600


async def _loose(store: Store) -> list[tuple[str, str]]:
    await anyio.sleep(_WHILE)
    return await store.loose_links(0, 1000)


@pytest.mark.anyio
class FileContract:
    """Add this beside `StoreContract` if the store keeps files."""

    async def test_chunks_come_back_as_they_were_first_written(
        self, store: Store, peer: Store
    ) -> None:
        assert store.keeps_files
        chunks = [b"", b"\0\xff", bytes(range(256)) * 4096 + b"more"]
        for index in (2, 1, 0):
            await store.write_chunk("s", "f", index, chunks[index])
            await peer.write_chunk("s", "f", index, b"later")
        assert [await peer.read_chunk("s", "f", index) for index in range(4)] == [*chunks, None]
        assert await listed(store) == []

    async def test_only_a_linked_session_reads_a_file(self, store: Store) -> None:
        for n, id in enumerate(ODD_IDS):
            await store.write_chunk(id, f"{n:02}", 0, id.encode())
        for n, id in enumerate(ODD_IDS):
            assert await store.read_chunk(id, f"{n:02}", 0) == id.encode()
            assert await store.read_chunk(ODD_IDS[n - 1], f"{n:02}", 0) is None
        assert sorted(await _loose(store)) == sorted(
            (id, f"{n:02}") for n, id in enumerate(ODD_IDS)
        )

    async def test_only_whole_files_are_linked(self, store: Store) -> None:
        await store.write_chunk("s", "whole", 0, b"0")
        await store.write_chunk("s", "part", 1, b"1")
        assert await store.link_files("t", ["whole", "part", "absent", "whole"]) == {"whole"}
        assert await store.link_files("t", []) == set()
        assert await store.read_chunk("t", "whole", 0) == b"0"
        assert await store.read_chunk("t", "part", 1) is None

    @pytest.mark.parametrize("how", ["delete", "expire", "settle"])
    async def test_a_file_goes_with_its_last_link(self, store: Store, how: str) -> None:
        async def unlink(id: str) -> None:
            if how == "delete":
                assert not await store.delete(id)
            elif how == "expire":
                await put(store, adding(id, 0))
                await anyio.sleep(_WHILE)
                assert await store.expire(0, 10) == [id]
            else:
                await anyio.sleep(_WHILE)
                await store.settle_links(id, [], ["f"], 0)

        for index in (1, 0):
            await store.write_chunk("s", "f", index, b"old")
        await store.link_files("t", ["f"])
        await unlink("s")
        assert [await store.read_chunk(id, "f", 1) for id in "st"] == [None, b"old"]
        await unlink("t")
        assert await _loose(store) == []
        assert await store.link_files("u", ["f"]) == set()
        await store.write_chunk("u", "f", 0, b"new")
        assert [await store.read_chunk("u", "f", index) for index in (0, 1)] == [b"new", None]

    async def test_deleting_a_session_removes_its_settled_links(self, store: Store) -> None:
        await put(store, adding("s", 0))
        await store.write_chunk("s", "f", 0, b"0")
        await store.settle_links("s", ["f"], [], 0)
        assert await store.delete("s")
        assert await store.link_files("s", ["f"]) == set()

    async def test_loose_links_come_oldest_first_and_linking_makes_them_young(
        self, store: Store
    ) -> None:
        for id, file in [("s", "c"), ("t", "a"), ("s", "b")]:
            await store.write_chunk(id, file, 0, b"0")
            await anyio.sleep(_WHILE)
        assert await store.loose_links(0, 2) == [("s", "c"), ("t", "a")]
        assert await store.loose_links(_AGES, 10) == []
        await store.link_files("s", ["c"])
        await anyio.sleep(_WHILE)
        await store.write_chunk("t", "a", 1, b"1")
        assert await _loose(store) == [("s", "b"), ("s", "c"), ("t", "a")]

    async def test_settled_and_young_links_are_not_dropped(self, store: Store) -> None:
        for file in ("kept", "young"):
            await store.write_chunk("s", file, 0, b"0")
        await store.link_files("t", ["kept"])
        await store.settle_links("s", ["kept", "absent"], ["young", "other"], _AGES)
        await store.link_files("s", ["kept"])
        await store.write_chunk("s", "kept", 1, b"1")
        assert sorted(await _loose(store)) == [("s", "young"), ("t", "kept")]
        await store.settle_links("s", [], ["kept", "young"], 0)
        assert [await store.read_chunk("s", file, 0) for file in ("kept", "young")] == [b"0", None]
        await store.write_chunk("t", "absent", 0, b"0")
        assert await store.read_chunk("s", "absent", 0) is None

    async def test_a_link_that_races_the_last_deletion_has_the_file_or_is_refused(
        self, store: Store, peer: Store
    ) -> None:
        linked: set[str] = set()

        async def link(file: str) -> None:
            linked.update(await peer.link_files("t", [file]))

        files = [f"f{n}" for n in range(10)]
        for file in files:
            await store.write_chunk(file, file, 0, b"0")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(link, file)
                tasks.start_soon(store.delete, file)
        assert {file for file in files if await store.read_chunk("t", file, 0)} == linked
        assert await store.link_files("u", files) == linked
