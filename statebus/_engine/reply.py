"""Streaming a model's response into the log.

One job stores all of a reply's deltas and then its end, so they keep their order and a cancelled
caller can neither lose nor repeat any.
"""

import math
import time
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Self

from statebus._engine.pieces import Delta, Pieces
from statebus._engine.tasks import Bell, join
from statebus._engine.transaction import refuse_deadlock
from statebus._model.blocks import Block, ToolUseBlock
from statebus._model.message import Message, Options, Source
from statebus._model.usage import Usage
from statebus._model.values import check_name, freeze_mapping, new_id, optional_text
from statebus._state.reply import close_reply
from statebus._state.state import AppState
from statebus.errors import DuplicateMessageError, InvalidValueError, MisuseError
from statebus.events import ReplyDelta, ReplyStarted

if TYPE_CHECKING:
    from statebus._engine.turn import Turn

_SLACK = 0.005


class Reply:
    """One response. Pieces of text, thinking and arguments may return before they are stored.

    ``part`` is any name for a block, such as the provider's index; a new name adds a block. With
    none, a piece continues the latest block of its kind. Whatever ``stop_reason``, ``model``,
    ``metadata`` and ``extra`` are set to by the end goes onto the message.
    """

    def __init__(
        self, turn: "Turn", id: str | None, provider: str | None, model: str | None
    ) -> None:
        self.id = new_id() if id is None else check_name(id, "id")
        self.model = model
        self.stop_reason: str | None = None
        self.metadata: Mapping[str, Any] = {}
        self.extra: Mapping[str, Any] = {}
        self._turn = turn
        self._source = Source("model", provider=provider, model=model)
        self._pieces = Pieces()
        self._message: Message | None = None
        self._error: Exception | None = None
        self._stage = "new"
        self._work = turn._core.committer.latch()
        self._stored = Bell()
        self._due = -math.inf
        self._hurried = self._cut_short = self._shown = False

    @property
    def message(self) -> Message:
        """The finished message. An empty one is here too, but is not in the transcript."""
        if self._message is None:
            raise MisuseError("a reply has its message once its `async with` block has ended")
        return self._message

    @property
    def tool_calls(self) -> list[ToolUseBlock]:
        return self.message.tool_calls

    def current(self, part: Hashable = None) -> Block | None:
        """Return a part's block as it stands, or the latest block."""
        return self._pieces.current(part)

    async def text(self, piece: str, part: Hashable = None) -> None:
        await self._append("text", piece, part)

    async def thinking(self, piece: str, part: Hashable = None) -> None:
        await self._append("thinking", piece, part)

    async def start_call(self, name: str, id: str | None = None, part: Hashable = None) -> None:
        """Begin a tool call whose arguments will come in pieces."""
        self._check()
        self._pieces.put(_call(name, id), part, unfinished=True)
        await self._flush()

    async def arguments(self, piece: str, part: Hashable = None) -> None:
        await self._append("arguments", piece, part)

    async def end_call(self, part: Hashable = None) -> None:
        """Mark a call as complete, so that it is kept even if the reply is cut short."""
        self._check()
        self._pieces.end_call(part)
        await self._flush()

    async def tool_call(
        self, name: str, input: Mapping[str, Any] | str = "", id: str | None = None
    ) -> None:
        """Add a whole call, with its input as a dict or as JSON text."""
        call = _call(name, id)
        is_text = isinstance(input, str)
        await self.block(call.with_arguments(str(input)) if is_text else call.replace(input=input))

    async def block(self, block: Block, part: Hashable = None) -> None:
        """Add a finished block, or replace a part's, as when its signature arrives."""
        self._check()
        self._pieces.put(block, part)
        await self._flush()

    async def usage(self, usage: object) -> None:
        """Set the usage so far, from a `Usage` or a provider's."""
        self._check()
        self._pieces.set_usage(Usage.from_provider(usage))
        await self._flush()

    async def __aenter__(self) -> Self:
        turn = self._turn
        if self._stage != "new" or turn._replying:
            raise MisuseError("a turn streams one reply at a time, and each reply once")
        self._stage, turn._replying = "starting", True
        try:
            await turn._write(self._begin, turn._seen)
            self._job = turn._core.tasks.start(self._run, inherit=True)
        except BaseException:
            turn._replying = False
            raise
        self._stage, self._job.orphaned = "open", False
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        self._stage, self._cut_short = "closed", error is not None
        self._hurry()
        try:
            await join(self._job)
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"The end of reply {self.id!r} could not be stored: {failure}")
        finally:
            self._turn._replying = False

    def _check(self) -> None:
        self._turn._core.check()
        if self._stage != "open":
            raise MisuseError("a reply takes pieces inside `async with turn.reply() as reply`")
        if self._error is not None:
            raise self._error
        root = self._turn._live.root
        if root is not None and self._turn._is_lost(root):
            raise self._turn._lost()

    async def _append(self, kind: str, piece: str, part: Hashable) -> None:
        self._check()
        was_waiting = bool(self._pieces.unstored)
        self._pieces.append(kind, piece, part)
        # Being overdue means that the caller gives the event loop too few turns to flush in.
        overdue = was_waiting and time.monotonic() > self._due + _SLACK
        if self._pieces.unstored and (overdue or not self._shown):
            self._shown = True
            await self._flush()
        elif not was_waiting:
            self._due = max(self._due, time.monotonic())
            self._work.set()
        if self._turn._is_cancelling():
            await self._turn._heed_cancel()

    async def _flush(self) -> None:
        refuse_deadlock(self._turn._live)
        stored = self._stored.next()
        self._hurry()
        await stored.wait()
        if self._error is not None:
            raise self._error

    def _hurry(self) -> None:
        self._hurried = True
        self._work.set()

    async def _run(self) -> None:
        try:
            while self._stage != "closed":
                pause = None
                if self._error is None and (self._pieces.unstored or self._hurried):
                    pause = self._due - time.monotonic()
                    if self._hurried or pause <= 0:
                        await self._store_pieces()
                        continue
                self._work = self._turn._core.committer.latch()
                await self._work.wait(pause)
            await self._store_end()
        finally:
            self._error = self._error or MisuseError("the reply has ended")
            self._stored.ring()

    async def _store_pieces(self) -> None:
        self._due, self._hurried = time.monotonic() + self._turn._core.options.flush_interval, False
        stored, self._stored = self._stored, Bell()
        try:
            await self._turn._store(self._emit, self._pieces.take())
        except Exception as error:
            self._error = error
            self._stored.ring()
        finally:
            stored.ring()

    def _begin(self, state: AppState, basis: int | None) -> None:
        if state._root.draft is not None:
            close_reply(state, cut_short=True)
        if state._root.conversation.entries.get(self.id):
            raise DuplicateMessageError(f"the transcript has a message {self.id!r}; use a new id")
        state._emit(ReplyStarted, self.id, self._source, state.iteration + 1, basis)

    def _emit(self, state: AppState, deltas: list[Delta]) -> None:
        for delta in deltas:
            text = "".join(delta.texts)
            state._emit(
                ReplyDelta, self.id, delta.index, delta.kind, text, delta.block, delta.usage
            )

    async def _store_end(self) -> None:
        deltas = self._pieces.restate() if self._error else self._pieces.take(last=True)
        try:
            options: Options = {
                "source": self._source.replace(model=self.model),
                "stop_reason": optional_text(self.stop_reason, "stop_reason"),
                "metadata": freeze_mapping(self.metadata, "metadata"),
                "extra": freeze_mapping(self.extra, "extra"),
            }
        except InvalidValueError:
            # What was streamed is still worth keeping.
            self._message = await self._turn._store(self._end, deltas, {})
            raise
        self._message = await self._turn._store(self._end, deltas, options)

    def _end(self, state: AppState, deltas: list[Delta], options: Options) -> Message:
        self._emit(state, deltas)
        return close_reply(state, cut_short=self._cut_short, **options)


def _call(name: str, id: str | None) -> ToolUseBlock:
    return ToolUseBlock(name, id=id) if id else ToolUseBlock(name)
