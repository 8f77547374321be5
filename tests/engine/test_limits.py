"""Input past a limit is refused under a memory cap, by name, and nothing is stored.

Each case runs in a child process. It prepares a session, and makes one call inside ``refused``.
"""

import contextlib
import resource
import sqlite3

import pytest

from statebus import Message, Plugin, StateBus, ToolUseBlock, current_tool, on
from statebus.errors import InvalidValueError, SessionBusyError
from statebus.plugins import Catalog
from tests.engine.support import Child, collector

MIB = 2**20
CASES = {}


def case(limit, cap=512 * MIB):
    def register(fn):
        CASES[fn.__name__] = fn, limit, cap
        return fn

    return register


class Scene:
    def __init__(self, bus, path):
        self.bus, self.path, self.session = bus, path, bus.session("s")

    @contextlib.asynccontextmanager
    async def refused(self, kind=InvalidValueError):
        before = await self.stored()
        with pytest.raises(kind) as caught:
            yield
        assert await self.stored() == before
        print(caught.value)

    async def stored(self):
        """Return the session's position, and how many rows each table has."""
        with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as database:
            names = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            rows = {
                name: database.execute(f"SELECT count(*) FROM {name}").fetchone()
                for (name,) in names.fetchall()
            }
        return (await self.session.snapshot()).cursor, rows

    async def add_call(self):
        message = Message.assistant([ToolUseBlock("tool", id="c")])
        await self.session.add_message(message)
        return message.tool_calls[0]

    async def in_a_tool(self, tool):
        call = await self.add_call()
        async with self.session.turn() as turn:
            result = await turn.run_tool(call, tool)
        assert not result.is_error, result.text


@case("limit of 100 messages")
async def inbox(scene):
    for number in range(100):
        assert await scene.session.send(Message.user("Hi", id=str(number)))
    assert not await scene.session.send(Message.user("Hi", id="0"))
    async with scene.session.turn(), scene.refused(SessionBusyError):
        await scene.session.send(Message.user("Stop that"), "interrupt")


@case("limit of 10,000 characters")
async def progress(scene):
    async def tool():
        async with scene.refused():
            await current_tool().progress("x" * 10_001)
        assert not current_tool().state.tool_progress
        await current_tool().progress("x" * 10_000)

    await scene.in_a_tool(tool)
    assert "x" * 10_001 not in str([event.to_dict() for event in await scene.session.history()])


@case("limit of 100 keys")
async def child_metadata(scene):
    async def tool():
        async with scene.refused():
            await current_tool().child_session({f"key {n}": n for n in range(101)})

    await scene.in_a_tool(tool)


@case("limit of 32 MiB")
async def edited_arguments(scene):
    call = await scene.add_call()
    async with scene.refused():
        await scene.session.approve(call, input={"text": "x" * (32 * MIB + 1)})


@case("1 to 1024 characters")
async def attachment_name(scene):
    await scene.session.attach(b"Tea", name="x" * 1024)
    async with scene.refused():
        await scene.session.attach(b"Tea", name="x" * 1025)


@case("1 to 256 characters")
async def attachment_media_type(scene):
    async with scene.refused():
        await scene.session.attach(b"Tea", media_type="text/" + "x" * 252)


@case("1 to 64 characters")
async def attachment_id(scene):
    await scene.session.attach(b"Tea", id="x" * 64)
    async with scene.refused():
        await scene.session.attach(b"Tea", id="x" * 65)


@case("limit of 33,554,432 bytes")
async def record_value(scene):
    await scene.session.set_record("key", bytes(32 * MIB - 1))
    async with scene.refused():
        await scene.session.set_record("key", bytes(32 * MIB + 1))


@case("1 to 4096 characters")
async def record_key(scene):
    await scene.session.set_record("x" * 4096, b"value")
    async with scene.refused():
        await scene.session.set_record("x" * 4097, b"value")


@case("limit of 128 MiB", cap=1024 * MIB)
async def record_about(scene):
    async with scene.refused():
        await scene.session.set_record("key", b"value", about=["x" * 256] * (MIB // 2))


@case("limit of 120 MiB", cap=1536 * MIB)
async def streamed_reply(scene):
    """A control character takes six bytes as it is stored, so this is soon over."""
    async with scene.session.turn() as turn, turn.reply() as reply:
        await reply.tool_call("tool")
        async with scene.refused():
            await reply.text("\x01" * (20 * MIB + 1))
        await reply.text("Hello")
    assert (await scene.session.snapshot()).messages[-1].text == "Hello"


@case("limit of 33,554,432 characters")
async def streamed_block(scene):
    async with scene.session.turn() as turn, turn.reply() as reply:
        await reply.tool_call("tool")
        async with scene.refused():
            await reply.text("x" * (32 * MIB + 1))
    assert (await scene.session.snapshot()).messages[-1].text == ""


@case("1 to 200 characters")
async def subscriber_name(scene):
    async with scene.refused():
        scene.bus.subscribe(collector([]), durable="x" * 201)
    scene.bus.subscribe(collector([]), durable="x" * 200)
    await scene.bus.drain()
    assert [info.name for info in await scene.bus.subscribers()] == ["x" * 200]


@case("1 to 200 characters")
async def subscriber_name_in_a_plugin(scene):
    async with scene.refused():

        class Billing(Plugin):
            @on(durable="x" * 201)
            async def charge(self, event): ...

        async with StateBus(scene.path, plugins=[Billing()]):
            pass


@case("at most 250 different words")
async def search_words(scene):
    catalog = Catalog()
    async with StateBus(plugins=[catalog]), scene.refused():
        await catalog.search(" ".join(f"word{n}" for n in range(251)))


@case("at most 20 names")
async def usage_groups(scene):
    catalog = Catalog()
    async with StateBus(plugins=[catalog]), scene.refused():
        await catalog.usage(by=[f"key{n}" for n in range(21)])


def cap_memory(size):
    resource.setrlimit(resource.RLIMIT_AS, (size, size))


async def run_case(name, path):
    fn, _, cap = CASES[name]
    cap_memory(cap)
    async with StateBus(path, lease=600) as bus:
        await bus.session("s").add_message(Message.user("Hi"))
        await fn(Scene(bus, path))


async def stream_a_file(path, size):
    async def pieces():
        for _ in range(size // MIB):
            yield bytes(MIB)

    cap_memory(size)
    async with StateBus(path) as bus:
        block = await bus.session("s").attach(pieces())
        print(sum([len(piece) async for piece in bus.session("s").stream_attachment(block)]))


@pytest.fixture(autouse=True)
def one_heap(monkeypatch):
    """Otherwise glibc reserves 64 MiB for each thread, which counts towards the cap."""
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
@pytest.mark.parametrize("name", CASES)
async def test_input_past_a_limit_is_refused_and_nothing_is_stored(name, tmp_path):
    with Child(run_case, name, str(tmp_path / "bus.db")) as child:
        (error,) = await child.result()
    assert CASES[name][1] in error
    assert len(error) < 400


@pytest.mark.anyio
async def test_an_attachment_has_no_limit_and_may_be_larger_than_memory(tmp_path):
    path = tmp_path / "bus.db"
    with Child(stream_a_file, str(path), 192 * MIB) as child:
        assert await child.result() == [str(192 * MIB)]
    path.unlink()
