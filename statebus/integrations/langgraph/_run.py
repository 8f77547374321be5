"""One run of a live graph: what its callbacks and its saver share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
from langgraph.types import Interrupt

from statebus import AppState, Message, StateBus, ToolUseBlock, thaw
from statebus.errors import RefusedError
from statebus.integrations.kit import Pending, Run, find_call, put_message
from statebus.integrations.langgraph._calls import calls_in
from statebus.integrations.langgraph._interning import Shown
from statebus.integrations.langgraph._records import ASKED, pack
from statebus.integrations.langgraph._views import json_of

T = TypeVar("T")

#: Where a config has its live run. LangGraph keeps keys with this prefix out of what it streams.
LIVE = "__pregel_statebus"
#: Seconds after which a model or a tool no longer waits for the checkpoint before it.
_PATIENCE = 30.0
_NOT_AGAIN = ("denied", "interrupted", "not_run", "unknown")


class LiveRun:
    """Its async methods run on the bus's loop."""

    def __init__(self, run: Run, is_chat: bool) -> None:
        self.run = run
        #: Whether the graph has the channel that the transcript shows.
        self.is_chat = is_chat
        self.shown = Shown()
        #: Whether the app has rewound the transcript, and whether to before every checkpoint.
        self.is_rewound = self.is_fresh = False
        #: The root graph's step that is running, and that of its last stored checkpoint.
        self.step, self.stored_step = -1, -2
        #: The calls that LangGraph has an answer for, and those that it will ask about again.
        self.decided: set[str] = set()
        self.undecided: set[str] = set()
        #: The call in whose tool each interrupt was raised.
        self.raised_in: dict[str, str] = {}
        #: What the callbacks have sent and not waited for.
        self.sent: list[Pending[Any]] = []
        self._failure: Exception | None = None
        self._waits: list[anyio.Event] = []

    async def update(self, change: Callable[[AppState], T]) -> T:
        await self._check_sent()
        return await self.run.update(change)

    async def _check_sent(self) -> None:
        """Raises if a guard has refused a reply, and goes on doing so."""
        for pending in list(self.sent):
            await pending
            with suppress(ValueError):
                self.sent.remove(pending)

    def stored(self, step: int | None, failure: Exception | None = None) -> None:
        """Hear from the saver of a checkpoint of the root graph, or of a failure."""
        if step is not None:
            self.stored_step, self.is_fresh = step, False
        self._failure = self._failure or failure
        while self._waits:
            self._waits.pop().set()

    @property
    def is_behind(self) -> bool:
        return self.stored_step < self.step - 1 or self._failure is not None

    async def catch_up(self, bus: StateBus) -> None:
        """Wait for the checkpoint that this step began with, which is stored in the background."""
        with anyio.move_on_after(_PATIENCE):
            while self.is_behind and self._failure is None:
                self._waits.append(progress := anyio.Event())
                await progress.wait()
        if self._failure is not None:
            raise self._failure

    async def admit(
        self, bus: StateBus, call_id: str, name: str | None, given: Mapping[str, Any] | None
    ) -> str | bool:
        """Return whether a tool may run, or what to tell the model in place of its result."""
        await self.catch_up(bus)
        before = await self.update(lambda state: find_call(state, call_id))
        if before is None:
            return True
        given = None if given is None else json_of(given)
        is_same_tool = name in (None, before.call.name)
        if call_id in self.undecided and before.status == "asking" and is_same_tool:
            return True  # It has passed the rules before, and only runs up to its interrupt.
        try:
            record = await self.run.start_tool(
                call_id, approved=call_id in self.decided, name=name, input=given
            )
        except RefusedError as error:
            return f"The tool was not run: {error}"
        if record is None:
            return True
        if record.result is not None and record.started_at is None:
            self.shown.adopted.add(record.result_message_id or "")  # The session has answered.
            return record.result.text
        if record.result is not None:
            return record.result.text if record.outcome in _NOT_AGAIN else True
        if record.status != "running":
            return False
        approved = thaw(record.call.input)
        may_be_edited = before.status == "allowed" or before.call.input != record.call.input
        if may_be_edited and call_id not in self.decided and given not in (None, approved):
            return f"The tool was not run. The user approved only these arguments: {approved}"
        return True

    async def ask(self, interrupts: Sequence[Interrupt]) -> None:
        """Have the session wait on the calls that interrupts are about, and note which they are."""
        for interrupt in interrupts:
            if outer := self.raised_in.get(interrupt.id):
                is_repeated = await self.update(partial(_repeat_if_answered, call_id=outer))
                if is_repeated:  # Its tool has started, so an answer resumes it and is no result.
                    await self.run.start_tool(outer, approved=True)
            for call_id in await self.update(partial(_note, interrupt=interrupt, outer=outer)):
                await self.run.ask_tool(call_id)


def _note(state: AppState, interrupt: Interrupt, outer: str | None) -> list[str]:
    """``outer`` is the call in whose tool the interrupt was raised."""
    ids = [outer] if outer else [record.call.id for record in calls_in(state, interrupt) or ()]
    if ids:
        state.set_record(ASKED + interrupt.id, pack([ids, outer is not None]), [])
    return ids


def _repeat_if_answered(state: AppState, call_id: str) -> bool:
    """A call that the session has answered cannot wait again, so add a copy of it that can."""
    record = find_call(state, call_id)
    if record is None or record.outcome != "success":
        return False
    call = ToolUseBlock(record.call.name, record.call.input, id=call_id)
    put_message(state, Message.assistant(call))
    return True
