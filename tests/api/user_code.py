"""Code as a user would write it, for mypy --strict. Each ignored line must be an error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, assert_type

import attrs

from statebus import (
    AppState,
    Bucket,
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
    on,
)
from statebus.events import Event, MessageAdded, ToolExecuted, VariableChanged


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
