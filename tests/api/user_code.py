"""Code as a user would write it, for mypy --strict. Each ignored line must be an error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, assert_type

import attrs

from statebus import (
    AppState,
    Bucket,
    FileBlock,
    ImmutableState,
    Message,
    MessageWindow,
    Plugin,
    Rule,
    SessionInfo,
    Snapshot,
    StateBus,
    Task,
    TextBlock,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
    Usage,
    blocking,
    current_tool,
    on,
)
from statebus.events import Event, MessageAdded, ToolExecuted, VariableChanged
from statebus.plugins import Worker


@attrs.frozen
class Titled(Event):
    type = "titler.titled"
    title: str


class Titler(Plugin):
    @on(MessageAdded)
    async def title(self, event: MessageAdded) -> None:
        await self.bus.session(event.session_id).emit(Titled(event.message.text))


@dataclass
class Cart:
    total: int


def on_variable(event: VariableChanged) -> None: ...


def on_either(event: MessageAdded | ToolExecuted) -> None: ...


def plain() -> None:
    state = AppState("s")
    state.subscribe(lambda event: event.message.text, MessageAdded)
    state.subscribe(on_variable, MessageAdded)  # type: ignore[arg-type]
    state.add_message(Message.assistant([TextBlock("a"), ToolUseBlock("f", {"q": 1})], id="m"))
    state.set_permissions(rules=[Rule("ask", "pay")])
    state.add_task(Task("Ship", blocked_by=["build"]))
    assert_type(state.messages, Sequence[Message])
    assert_type(state.variables, Mapping[str, Any])
    assert_type(state.snapshot().add_message(Message.user("Hi")), ImmutableState)
    assert_type(state.get_bucket(Bucket("cart", Cart)), Cart | None)
    state.seq = 3  # type: ignore[misc]


async def main() -> None:
    async with StateBus("chat.db", plugins=[Titler(), "token_counter"]) as bus:
        bus.subscribe(lambda event: event.message.text, MessageAdded)
        bus.subscribe(lambda event: event.key, MessageAdded)  # type: ignore[attr-defined]
        bus.subscribe(lambda event: event.message)  # type: ignore[attr-defined]
        bus.subscribe(on_either, MessageAdded, ToolExecuted)
        bus.subscribe(on_variable, MessageAdded)  # type: ignore[arg-type]
        session = bus.session("alice")
        await session.add_message("not a message")  # type: ignore[arg-type]
        await session.set_variable("n", 1, scope="session")
        assert_type(await session.update(lambda state: state.seq), int)
        assert_type(await bus.sessions(), list[SessionInfo])
        async with session.transaction() as state:
            assert_type(state, AppState)
        async with session.follow() as feed:
            assert_type(await anext(feed), Event | Snapshot)
        async with session.watch(lambda state: state.token_count) as values:
            assert_type(await anext(values), int)
        async with session.turn(if_busy="reject") as turn:
            window = MessageWindow(max_tokens=8000).select(await turn.snapshot(), system="Hi")
            async with turn.reply() as reply:
                await reply.text(window[-1].text)
            assert_type(await turn.run_tool(reply.tool_calls[0], len), ToolResultBlock)


async def research(question: str) -> str:
    await current_tool().progress("Asking")
    child = await current_tool().child_session({"agent": "researcher"})
    await child.send(Message.user(question, id="task"))
    return (await child.answered()).messages[-1].text


async def agent(turn: Turn) -> None:
    async for window in turn.steps({"research": research}, system="Hi", retry_safe=["research"]):
        assert_type(window, list[Message])


def plain_research(question: str) -> str:
    blocking.current_tool().progress("Asking")
    child = blocking.current_tool().child_session()
    assert_type(child.send(Message.user(question), mode="steer"), bool)
    return child.answered().messages[-1].text


def plain_agent(turn: blocking.Turn) -> None:
    for window in turn.steps({"research": plain_research}, max_steps=None):
        assert_type(window, list[Message])


async def content(bus: StateBus) -> None:
    session = bus.session("alice")
    block = await session.attach(b"Buy tea", name="notes.txt")
    assert_type(block, FileBlock)
    assert_type(await session.read_attachment(block), bytes)
    async for piece in session.stream_attachment(block.id):
        assert_type(piece, bytes)
    assert_type(await session.attachments(), list[FileBlock])
    assert_type(await session.load_attachments([Message.user([block])]), list[Message])
    assert_type(await session.erase("m1"), int)
    await session.erase(before="yesterday")  # type: ignore[arg-type]
    assert_type(await bus.delete_sessions({"user": "u42"}), list[str])


async def runs() -> None:
    Worker(plain_agent)  # type: ignore[arg-type]
    blocking.Worker(agent)  # type: ignore[arg-type]
    blocking.Worker(plain_agent, drain="soon")  # type: ignore[arg-type]
    blocking.StateBus(plugins=[blocking.Worker(plain_agent, concurrency=8)])
    async with StateBus(plugins=[Worker(agent, where={"agent": "researcher"})]) as bus:
        session = bus.session("alice")
        assert_type(await session.send(Message.user("Hi"), mode="interrupt"), bool)
        await session.send(Message.user("Hi"), mode="now")  # type: ignore[arg-type]
        assert_type(await session.withdraw("m1"), bool)
        await session.approve("m2:0", input={"question": "Why?"})
        assert_type(await session.total_usage(), Usage)
        state = await session.answered()
        assert_type(state.inbox, Sequence[Message])
        assert_type(state.run_id, str | None)
        assert_type(state.tool_progress, Mapping[str, str])
        assert_type(state.children, Mapping[str, str])
        assert_type(bus.stats().running + bus.stats().waiting, int)
        assert_type((await bus.sessions())[0].abandoned, bool)
