"""The cache of files that tools have read."""

import os

import pytest

from statebus import StateBus, current_tool
from statebus.errors import InvalidValueError
from tests.loop.support import asked

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


def rewrite(path, text, later_by):
    status = path.stat()
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + later_by))


async def cached(session):
    return [os.path.basename(path) for path in await session.cached_files()]


async def test_a_file_is_read_again_only_if_its_time_or_size_changed(session, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("one")
    assert await session.read_file(path) == "one"
    rewrite(path, "two", later_by=0)
    assert await session.read_file(path) == "one"
    rewrite(path, "two", later_by=10**9)
    assert await session.read_file(path) == "two"
    rewrite(path, "three", later_by=0)
    assert await session.read_file(path) == "three"
    path.unlink()
    with pytest.raises(FileNotFoundError):
        await session.read_file(path)


async def test_the_least_recently_read_leave_by_count_and_by_bytes(tmp_path):
    for name, size in {"a": 1, "b": 1, "c": 1, "big": 10, "huge": 11}.items():
        (tmp_path / name).write_text("x" * size)
    async with StateBus(max_cached_files=2, max_cached_bytes=10) as bus:
        session = bus.session("s")
        await session.set_tool_context(cwd=tmp_path)
        for name in "abac":
            await session.read_file(name)
        assert await cached(session) == ["a", "c"]
        assert len(await session.read_file("huge")) == 11
        assert await cached(session) == ["a", "c"]
        await session.read_file("big")
        assert await cached(session) == ["big"]


async def test_a_tool_shares_the_cache_which_stays_out_of_the_log(session, elsewhere, tmp_path):
    (tmp_path / "notes.txt").write_text("classified")
    await session.set_tool_context(cwd=tmp_path)
    async with session.turn() as turn:
        (call,) = await asked(turn, "size", path="notes.txt")
        result = await turn.run_tool(call, lambda path: len(current_tool().read_file(path)))
    assert (result.content, await cached(session)) == ("10", ["notes.txt"])
    assert "classified" not in str([event.to_dict() for event in await session.history()])
    await elsewhere.reset()
    assert await cached(session) == []


async def test_text_reads_the_same_however_it_was_saved(tmp_path):
    path = tmp_path / "notes.txt"
    async with StateBus(max_cached_files=0) as bus:
        session = bus.session("s")
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
            for newline in ("\n", "\r\n", "\r"):
                path.write_text("café\nau lait\n", encoding, newline=newline)
                assert await session.read_file(path) == "café\nau lait\n"
        path.write_bytes(b".\0./a\0")
        assert await session.read_file(path) == ".\0./a\0"
        path.write_text("café", "cp1252")
        assert await session.read_file(path, "cp1252") == "café"
        for unreadable, advice in ((path, "encoding="), (tmp_path, "regular file")):
            with pytest.raises(InvalidValueError, match=advice):
                await session.read_file(unreadable)
