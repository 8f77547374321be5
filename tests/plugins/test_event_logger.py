import json
import logging

import attrs
import pytest

from statebus import Message, Rule, current_tool, events
from statebus.events import Event, UnknownEvent
from statebus.plugins import EventLogger, Worker
from tests.plugins.support import running

pytestmark = pytest.mark.anyio
SECRET = "swordfish"


@attrs.frozen
class Noted(Event):
    type = "test.noted"
    key: str


async def everything(session):
    """Cause every type of event, with the secret in each place that holds content."""
    await session.set_metadata(title=SECRET)
    await session.set_variable("name", {SECRET: SECRET})
    await session.set_tool_context(env={"TOKEN": SECRET})
    await session.set_permissions([Rule("deny", "write", {"text": SECRET * 1000})], mode="ask")
    await session.add_task(SECRET)
    await session.emit(Noted(SECRET))
    await session.set_record("theirs", SECRET.encode(), [])
    await session.delete_records(["theirs"])
    await session.record_usage({"input_tokens": 1})
    with pytest.raises(ValueError, match=SECRET):
        async with session.turn() as turn:
            await turn.add_message(Message.user(SECRET, id="q", metadata={"m": SECRET}))
            async with turn.reply():
                pass
            async with turn.reply() as reply:
                await reply.thinking(SECRET)
                await reply.tool_call("search", {"q": SECRET})
            await session.approve(reply.tool_calls[0], remember=True)
            await turn.run_tool(reply.tool_calls[0], lambda q: q)
            await turn.finish_tool(reply.tool_calls[0], SECRET * 2)
            await turn.add_message(Message.assistant(SECRET, id="a"))
            raise ValueError(SECRET)
    async with session.turn():
        await session.cancel()
    await session.replace_message("q", SECRET * 2)
    await session.pin_message("q")
    await session.compact(lambda _: SECRET, keep=0)
    await session.remove_message("a")
    await session.add_message(Message.assistant(SECRET, id="b"))
    await session.rewind("q")
    await session.switch_to("b")
    await session.reset()
    await session.set_metadata(worked=False)
    for id in ("kept", "withdrawn"):
        await session.send(Message.user(SECRET, id=id))
    await session.withdraw("withdrawn")
    await session.set_metadata(worked=True)
    await session.answered()


def worker():
    async def tool():
        await current_tool().progress(SECRET)
        await current_tool().child_session({"title": SECRET})

    async def agent(turn):
        async with turn.reply() as reply:
            await reply.tool_call("tool")
        await turn.run_tool(reply.tool_calls[0], tool)

    return Worker(agent, where={"worked": True})


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.INFO, "statebus.events")
    return lambda: [record for record in caplog.records if record.name == "statebus.events"]


async def test_every_event_gets_a_record_and_none_holds_content(records):
    async with running(None, EventLogger(), worker()) as bus:
        await everything(bus.session("a"))
        await bus.session("a").erase("q")
        log = await bus.session("a").history()
    types = {getattr(events, name) for name in events.__all__} - {Event, UnknownEvent}
    types.remove(events.SessionRemoved)
    assert {type(event) for event in log} == types | {Noted}
    own = [record.event for record in records() if record.event["session_id"] == "a"]
    assert [(event["type"], event["seq"]) for event in own] == [(e.type, e.seq) for e in log]
    queued = next(event for event in own if event["type"] == "message_queued")
    assert (queued["message_id"], queued["mode"]) == ("kept", "queue")
    assert SECRET not in repr([vars(record) for record in records()])
    executed = next(r.event for r in records() if r.event["type"] == "tool_executed")
    assert (executed["tool"], executed["is_error"]) == ("search", False)
    assert json.loads(json.dumps(executed)) == executed


async def test_content_is_there_when_asked_for(records):
    async with running(None, EventLogger(content=True), worker()) as bus:
        await everything(bus.session("a"))
        log = await bus.session("a").history()
    own = [record.event for record in records() if record.event["session_id"] == "a"]
    assert own == [event.to_dict() for event in log]
    assert SECRET in records()[0].getMessage()


@pytest.mark.parametrize("content", [False, True])
async def test_no_text_can_forge_a_line(records, content):
    text = "x\nERROR %s forged\r\x1b[2J\x85\u2028\u202e"
    async with running(None, EventLogger(content=content)) as bus:
        session = bus.session(text)
        await session.add_message(Message.user(text, id=text))
        await session.set_variable(text, text)
        await session.emit(UnknownEvent(f"{text}.{text}", {text: text}))
    assert [record.getMessage().isprintable() for record in records()] == [True] * 3
    assert records()[0].event["session_id"] == text


async def test_the_logger_and_the_level_can_be_chosen(caplog):
    caplog.set_level(logging.DEBUG, "audit")
    async with running(None, EventLogger("audit", level=logging.DEBUG)) as bus:
        await bus.session("a").add_message(Message.user("Hi", id="m"))
    line = "message_added session_id='a' seq=1 message_id='m' role='user' tokens=2"
    assert caplog.record_tuples == [("audit", logging.DEBUG, line)]
