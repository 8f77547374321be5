"""One bus for every adapter, thread and loop."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from statebus import Message, StateBus, blocking
from statebus._engine.hosting.link import _place_of
from statebus.errors import MisuseError, NotFoundError, ReentrantError, SetupError, StoreError
from statebus.integrations.kit import connect
from statebus.stores import MemoryStore
from tests.conftest import ROOT

pytestmark = pytest.mark.anyio


async def say(bus, text):
    await bus.session("a").add_message(Message.user(text))


async def texts(bus):
    return [message.text for message in (await bus.session("a").snapshot()).messages]


async def itself(bus):
    return bus


def test_every_spelling_of_a_store_shares_one_bus_which_opens_on_first_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").symlink_to(tmp_path)
    link = connect("chat.db")
    others = [tmp_path / "chat.db", "sqlite:///chat.db", "here/chat.db", link]
    assert all(connect(other) is link for other in others)
    assert connect("other.db") is not link
    assert not (tmp_path / "chat.db").exists()
    monkeypatch.chdir("/")
    with ThreadPoolExecutor(8) as threads:
        buses = set(threads.map(lambda _: link.call(itself).result(), range(8)))
    link.close()
    assert len(buses) == 1
    assert (tmp_path / "chat.db").exists()


def test_threads_and_loops_that_come_and_go_lose_no_write(durable):
    link = connect(durable)

    async def wait_for(text):
        await link.call(say, text)

    ways = [
        lambda: link.call(say, "thread").result(),
        lambda: asyncio.run(wait_for("asyncio")),
        lambda: anyio.run(wait_for, "trio", backend="trio"),
    ]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda way: way(), ways * 4))
    link.close()
    assert sorted(link.call(texts).result()) == sorted(["thread", "asyncio", "trio"] * 4)
    link.close()


@pytest.mark.embedded
async def test_an_open_bus_is_used_on_its_own_loop_and_is_not_closed(bus):
    link = connect(bus)
    await link.call(say, "loop")
    await anyio.to_thread.run_sync(lambda: link.call(say, "thread").result())
    with pytest.raises(ReentrantError, match="own event loop"):
        link.call(texts).result()
    link.close()
    assert await texts(bus) == ["loop", "thread"]


def test_a_blocking_bus_is_used_until_it_closes():
    with blocking.StateBus() as bus:
        link = connect(bus)
        link.call(say, "hi").result()
        assert bus.session("a").snapshot().messages[0].text == "hi"
    with pytest.raises(MisuseError, match="closed"):
        link.call(texts).result()


def test_errors_come_out_as_themselves_and_a_failed_opening_is_tried_again(tmp_path):
    with pytest.raises(SetupError, match="scheme"):
        connect("mysql://127.0.0.1/chat")
    with pytest.raises(SetupError, match="give the bus"):
        connect(MemoryStore())
    path = tmp_path / "chat.db"
    path.write_text("This is no database. " * 100)
    link = connect(path)
    with pytest.raises((SetupError, StoreError), match=r"chat\.db"):
        link.call(texts).result()
    path.unlink()
    with pytest.raises(NotFoundError):
        link.call(lambda bus: bus.session("a").rewind("none")).result()
    link.close()


def test_a_failure_that_nobody_waits_for_is_logged(caplog):
    link = connect(StateBus())
    link.call(lambda bus: bus.session("a").rewind("none"))
    link.call(texts).result()
    link.close()
    gc.collect()
    assert "nobody waited for" in caplog.text


def test_closing_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    link = connect(tmp_path / "chat.db")
    link.call(say, "hi").result()
    link.close()
    assert not [t for t in set(threading.enumerate()) - before if t.name == "statebus"]


PROGRAM = """
import os, sys
from statebus import Message
from statebus.integrations.kit import connect

def say(text):
    run = connect(sys.argv[1]).run(text)
    run.open().result()
    run.reply().text(text)
    run.update(lambda state: None).result()

say("parent")
if sys.argv[2] == "fork" and not os.fork():
    say("child")
elif sys.argv[2] == "fork":
    assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("how", ["plain", "fork"])
def test_a_program_that_exits_in_a_run_ends_its_turn_and_keeps_its_text(postgres_server, how):
    url = postgres_server.url()
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, url, how]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    with blocking.StateBus(url) as bus:
        for name in ["parent", "child"][: 1 + (how == "fork")]:
            state = bus.session(name).snapshot()
            assert (state.turn_id, state.messages[0].text) == (None, name)


def test_a_missing_setting_does_not_give_a_store_in_memory():
    with pytest.raises(SetupError, match="None names no store"):
        connect(None)


@pytest.mark.parametrize(
    "driver, url",
    [("redis", "redis://127.0.0.1:9?db="), ("psycopg", "postgresql://127.0.0.1:9?dbname=")],
)
def test_urls_that_differ_only_in_an_option_share_neither_bus_nor_turn(driver, url):
    pytest.importorskip(driver)
    one, other = connect(f"{url}1"), connect(f"{url}2")
    assert one is connect(f"{url}1") and one is not other
    assert _place_of(one._store) != _place_of(other._store)
