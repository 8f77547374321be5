"""Erased text leaves the catalog, and nothing else does."""

import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest

from statebus import Message, ToolUseBlock
from statebus.plugins import Catalog
from statebus.plugins._catalog import _erasure
from statebus.stores import MemoryStore
from tests.plugins.catalog.support import answer, contents, everything, found, rows, spent
from tests.plugins.support import running

pytestmark = pytest.mark.anyio
SECRET = "xq7zebracorn"


@pytest.fixture
def place(target, where):
    return None if where == target else where


async def tell(bus):
    """Put the secret in an earlier version, a call, a result, a file's name, a summary, a fork."""
    session = bus.session("alice")
    await session.add_message(Message.user("Where do otters sleep?", id="kept"))
    await session.add_message(Message.user(f"It is {SECRET}", id="edited"))
    await session.replace_message(Message.user("Never mind", id="edited"))
    calling = answer([ToolUseBlock("login", {"password": SECRET})], id="call")
    await session.add_message(calling)
    await session.add_message(Message.tool_result(calling.tool_calls[0], SECRET, id="result"))
    file = await session.attach(b"data", name=f"{SECRET}.txt")
    await session.add_message(Message.user([file], id="file"))
    await session.compact(lambda messages: answer(SECRET, (7, 1)), keep=0)
    await session.fork("fork")


async def forget(bus):
    for id in "edited", "call", "result", "file":
        await bus.session("alice").erase(id)


def on_disk(where):
    """A query sees no deleted word, so look at the bytes. The index shares the starts of words."""
    files = Path(where).parent.glob(f"{Path(where).name}*")
    # In another process, since closing a file here would drop this one's locks on it.
    return subprocess.run(["grep", "-q", SECRET[3:], *files]).returncode == 0


@pytest.mark.parametrize("is_running", [True, False])
async def test_another_bus_erases(target, place, where, is_running):
    catalog = Catalog(place)
    async with running(target) as other:
        async with running(target, catalog):
            await tell(other)
            assert sorted(await found(catalog, SECRET)) == sorted(["call", "file", "result"] * 2)
            if is_running:
                await forget(other)
                await catalog.bus.drain()
                assert "://" in where or not on_disk(where)
        if not is_running:
            await forget(other)
    async with running(target, catalog):
        assert await spent(catalog, "session") == {("alice",): 1007}
        assert await found(catalog, "otters") == ["kept", "kept"]
        assert await found(catalog, "login", tool="login") == ["call", "call"]
        assert SECRET not in await everything(where)
        assert "://" in where or not on_disk(where)
        purged = await contents(where)
    async with running(target, catalog):
        await catalog.rebuild()
        assert await contents(where) == purged


async def test_a_late_repeat_brings_nothing_back(target, place, where):
    catalog = Catalog(place)
    async with running(target, catalog) as bus:
        await tell(bus)
        stale = await bus.session("alice").history()
        await forget(bus)
        await bus.drain()
        await catalog._hear(stale)
        assert SECRET not in await everything(where)


async def test_an_id_that_is_used_again_keeps_its_new_text(target, place):
    catalog = Catalog(place)
    async with running(target, catalog) as bus:
        session = bus.session("alice")
        await session.add_message(Message.user(SECRET, id="m"))
        await session.remove_message("m")
        between = datetime.now(UTC)
        await session.add_message(Message.user("otters", id="m"))
        await bus.drain()
        assert await session.erase(before=between) == 1
        assert await found(catalog, "otters") == ["m"]


async def test_a_catalog_that_is_behind_finds_nothing_erased_or_deleted(target, place):
    class Held(Catalog):
        gate = None

        async def _hear(self, events):
            if self.gate:
                await self.gate.wait()
            await super()._hear(events)

    catalog = Held(place)
    async with running(target, catalog, catch_up_timeout=0.01) as bus:
        for id in "kept", "erased", "deleted":
            await bus.session(id).add_message(Message.user(SECRET, id=id))
        await bus.drain()
        catalog.gate = anyio.Event()
        await bus.session("erased").erase("erased")
        await bus.session("deleted").delete()
        assert [hit.message_id for hit in await catalog.search(SECRET, limit=1)] == ["kept"]
        catalog.gate.set()


async def test_a_failure_before_the_index_is_clean_is_made_up_for(tmp_path, monkeypatch):
    async def fail(self):
        raise RuntimeError("cut short")

    store, where = MemoryStore(), str(tmp_path / "catalog.db")
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="cut short"):
        patch.setattr(_erasure.Scrubber, "_rewrite_index", fail)
        async with running(store, Catalog(where), close_timeout=0.5) as bus:
            await tell(bus)
            await bus.drain()
            await bus.session("alice").erase(before=datetime.now(UTC))
            await bus.drain()
    assert on_disk(where)
    async with running(store, Catalog(where)) as bus:
        await bus.drain()
    assert not on_disk(where)


async def test_a_large_index_is_merged_a_part_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(_erasure, "_INDEX_PAGES", 8)
    store, where = MemoryStore(), str(tmp_path / "catalog.db")
    catalog = Catalog(where)
    async with running(store, catalog) as bus:
        await tell(bus)
        for n in range(6):
            words = " ".join(f"w{n}x{m}" for m in range(3000))
            await bus.session("bob").add_message(Message.user(words, id=f"m{n}"))
            await bus.drain()
        assert (await rows(where, "SELECT count(*) FROM {t}words_data"))[0][0] > 24
        await forget(bus)
        assert await found(catalog, "w3x77") == ["m3"]
    assert not on_disk(where)
    with closing(sqlite3.connect(where)) as db:
        words = "statebus_catalog_words"
        db.execute(f"INSERT INTO {words} ({words}) VALUES ('integrity-check')")
