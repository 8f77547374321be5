"""What the servers' files hold after an erasure, and the manual's steps to clear it."""

import re

import pytest

from statebus import Message, StateBus
from tests.conftest import ROOT
from tests.servers import Postgres, Redis
from tests.stores.support import command, place, sql, until

pytestmark = pytest.mark.anyio

SECRET = "hunter2-is-the-password"


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def say_and_erase(url, before_erasing):
    """Erase a loose message and a packed one, with their files. Return the bytes that must go."""
    async with StateBus(url) as bus:
        for id in "packed", "loose":
            session = bus.session(id)
            file = await session.attach(SECRET.encode(), name="notes.txt")
            await session.add_message(Message.user([SECRET, file], id="oops"))
            await session.add_message(Message.user("Hello"))
            if id == "packed":
                assert await bus.store.pack(0, 1) == 1
        _, [pack] = await bus.store._read("packed", 0, 1)
        before_erasing()
        for id in "packed", "loose":
            await bus.session(id).erase("oops")
    return [SECRET.encode(), pack.data]


def folders_with(server, wanted):
    found = set()
    for path in server.folder.rglob("*"):
        if path.is_file() and wanted in path.read_bytes():
            found.add(path.relative_to(server.folder).parts[:2][-1].partition(".")[0])
    return found


async def test_the_manuals_steps_clear_the_files_of_postgres():
    manual = (ROOT / "docs" / "guides" / "erasure.md").read_text("utf-8")
    [steps] = re.findall(r"\*\*PostgreSQL\*\*.*?```sql\n(.*?)\n```", manual, re.DOTALL)
    with Postgres() as server:
        url = server.url()
        erased = await say_and_erase(url, lambda: sql(url, "ANALYZE; CHECKPOINT"))
        sql(url, "CHECKPOINT")
        assert [folders_with(server, one) for one in erased] == [{"base", "pg_wal"}] * 2
        for step in steps.replace("statebus.", f"{place(url)}.").splitlines():
            sql(url, step)
        listing = "SELECT name FROM pg_ls_waldir()"
        old = set(sql(url, listing))
        while old & set(sql(url, listing)):
            sql(url, "SELECT pg_switch_wal()")
            sql(url, "CHECKPOINT")
        assert [folders_with(server, one) for one in erased] == [set(), set()]


async def test_the_manuals_steps_clear_the_files_of_redis():
    def is_done():
        info = command(url, "INFO", "persistence")
        return not (info["aof_rewrite_in_progress"] or info["rdb_bgsave_in_progress"])

    with Redis("--rdbcompression", "no") as server:  # A search cannot see compressed text.
        url = server.url()
        erased = await say_and_erase(url, lambda: command(url, "SAVE"))
        assert [folders_with(server, one) for one in erased] == [{"appendonly", "dump"}] * 2
        for step in "BGREWRITEAOF", "BGSAVE":
            command(url, step)
            await until(is_done)
        await until(lambda: len(list(server.folder.glob("appendonlydir/*"))) == 3)
        assert [folders_with(server, one) for one in erased] == [set(), set()]
