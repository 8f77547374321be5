"""Streaming a model's response into the log.

A reply has one write under way at a time, and its caller's task has no part in that. So its deltas
and its end keep their order, and a cancelled caller can neither lose nor repeat any.
"""

import time
from collections.abc import Hashable, Mapping
from contextvars import copy_context
from functools import partial
from typing import Any, Self

import anyio

from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import join
from statebus._engine.turn.buffer import Delta, ReplyBuffer
from statebus._engine.turn.writer import TurnWriter
from statebus._engine.write.locks import refuse_deadlock
from statebus._model.blocks import Block, ToolUseBlock, with_key
from statebus._model.message import Message, Options, Source
from statebus._model.usage import Usage
from statebus._model.values import check_flag, check_name, freeze_mapping, new_id, optional_text
from statebus._state.buckets import Root
from statebus._state.reply import Ending, close_reply
from statebus._state.state import AppState
from statebus.errors import DuplicateMessageError, InvalidValueError, MisuseError
from statebus.events import ReplyDelta, ReplyStarted
from statebus.stores._latch import Latch

#: Seconds for which a reply that has paused may take its pieces, however busy the loop is.
_HEAD_START = 0.002
#: No round comes once the bus has closed.
_LONGEST_PAUSE = 5.0


class Reply:
    """One response. Pieces of text, thinking and arguments may return before they are stored.

    ``part`` is any name for a block, such as the provider's index; a new name adds a block. With
    none, a piece continues the latest block of its kind. Whatever ``stop_reason``, ``model``,
    ``metadata`` and ``extra`` are set to by the end goes onto the message.
    """

    def __init__(
        self,
        writer: TurnWriter,
        id: str | None,
        provider: str | None,
        model: str | None,
        buffered: bool = False,
    ) -> None:
        self.id = new_id() if id is None else check_name(id, "id")
        self.model = model
        self.stop_reason: str | None = None
        self.metadata: Mapping[str, Any] = {}
        self.extra: Mapping[str, Any] = {}
        self._writer = writer
        self._source = Source("model", provider=provider, model=model)
        self._buffer = ReplyBuffer()
        self._message: Message | None = None
        self._ending: Ending | None = None
        self._error: Exception | None = None
        self._stage = "new"
        self._is_buffered = check_flag(buffered, "buffered")
        self._flusher = writer.core.flusher
        #: Notified once what is unstored now has been stored, and once the write under way is over.
        self._stored = Notifier()
        self._storing: Notifier | None = None
        self._deltas: list[Delta] = []
        #: The callers that have paused, and the time before which none is paused again.
        self._paused: list[Latch] = []
        self._unpaused_until = 0.0
        #: The latest state in which the turn was found not to be lost, and whether it was stopped.
        self._checked: Root | None = None
        self._is_stopping = False
        self._in_round = self._hurried = self._cut_short = self._shown = self._is_resumed = False

    @property
    def message(self) -> Message:
        """The finished message. An empty or refused one has no place in the transcript."""
        if self._message is None:
            raise MisuseError("a reply has its message once its `async with` block has ended")
        return self._message

    @property
    def tool_calls(self) -> list[ToolUseBlock]:
        return self.message.tool_calls

    def current(self, part: Hashable = None) -> Block | None:
        """Return a part's block as it stands, or the latest block."""
        return self._buffer.current(part)

    async def text(self, piece: str, part: Hashable = None) -> None:
        if self._append("text", piece, part):
            await self._catch_up()

    async def thinking(self, piece: str, part: Hashable = None) -> None:
        if self._append("thinking", piece, part):
            await self._catch_up()

    async def start_call(self, name: str, id: str | None = None, part: Hashable = None) -> None:
        """Begin a tool call whose arguments will come in pieces. Its key is fixed from now on."""
        self._check()
        self._buffer.put(self._keyed_call(name, id), part, unfinished=True)
        await self._added()

    async def arguments(self, piece: str, part: Hashable = None) -> None:
        if self._append("arguments", piece, part):
            await self._catch_up()

    async def end_call(self, part: Hashable = None) -> None:
        """Mark a call as complete, so that it is kept even if the reply is cut short."""
        self._check()
        self._buffer.end_call(part)
        await self._added()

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
        self._buffer.put(block, part)
        await self._added()

    async def usage(self, usage: object) -> None:
        """Set the usage so far, from a `Usage` or a provider's."""
        self._check()
        self._buffer.set_usage(Usage.from_provider(usage))
        await self._added()

    async def __aenter__(self) -> Self:
        writer = self._writer
        if self._stage != "new" or writer.replying:
            raise MisuseError("a turn streams one reply at a time, and each reply once")
        self._stage, writer.replying = "starting", True
        try:
            await writer.write(self._begin, writer.seen)
            writer.seen = None
        except BaseException:
            writer.replying = False
            raise
        self._stage, self._context = "open", copy_context()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        self._stage, self._cut_short = "closed", error is not None
        try:
            job = self._context.run(self._writer.core.tasks.start, self._finish, inherit=True)
            self._writer.reply_end = job
            await join(job)
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"The end of reply {self.id!r} could not be stored: {failure}")
        finally:
            self._writer.replying = False

    def _keyed_call(self, name: str, id: str | None) -> ToolUseBlock:
        return with_key(_call(name, id), f"{self.id}:{new_id()}")

    def _check(self) -> None:
        writer = self._writer
        writer.core.lifetime.check()
        if self._stage != "open":
            raise MisuseError("a reply takes pieces inside `async with turn.reply() as reply`")
        if self._error is not None:
            raise self._error
        if (root := writer.session.root) is not self._checked and root is not None:
            if writer.is_lost(root):
                raise writer.lost()
            self._checked, self._is_stopping = root, root.turns.cancelling

    def _append(self, kind: str, piece: str, part: Hashable) -> bool:
        """Take a piece, and return whether its caller has to wait for `_catch_up`."""
        self._check()
        self._buffer.append(kind, piece, part)
        if self._in_round:
            is_late = time.monotonic() > self._flusher.overdue
            return is_late or self._is_stopping or not self._shown
        if self._buffer.unstored:
            if not self._shown:
                return True
            self._join_round()
        return self._is_stopping

    async def _added(self) -> None:
        """Store what is not a piece, or if the reply is buffered, treat it as one."""
        if not self._is_buffered:
            await self._flush()
            return
        if not self._in_round:
            self._join_round()
        await self._keep_pace()

    async def _catch_up(self) -> None:
        if self._buffer.unstored and not self._shown:
            self._shown = True
            await self._flush()
        await self._keep_pace()

    async def _keep_pace(self) -> None:
        if self._in_round and (now := time.monotonic()) > self._flusher.overdue:
            if not self._flusher.is_crowded:
                await self._run_slice()
            elif now > self._unpaused_until:
                await self._pause()
        if self._writer.is_cancelling():
            await self._writer.heed_cancel()

    async def _run_slice(self) -> None:
        """This caller may give the event loop too few turns to store anything in."""
        self._flusher.run_slice()
        if self._buffer.unstored:
            await self._flush()
        elif self._storing is not None:
            refuse_deadlock(self._writer.session)
            await self._storing.next().wait()
        else:  # Memory has stored it at once, but followers and a cancel need their turn too.
            await anyio.lowlevel.checkpoint()

    async def _pause(self) -> None:
        self._paused.append(resume := self._writer.core.tasks.latch())
        self._flusher.has_pause = True
        await resume.wait(_LONGEST_PAUSE)
        self._unpaused_until = time.monotonic() + _HEAD_START

    async def _flush(self) -> None:
        refuse_deadlock(self._writer.session)
        stored, self._hurried = self._stored.next(), True
        self._flusher.note_flush()
        self._store_pieces()
        await stored.wait()
        if self._error is not None:
            raise self._error

    def _join_round(self) -> None:
        self._in_round = True
        self._flusher.add(self._take_round)

    def _take_round(self) -> bool:
        # A reply that has paused gets one chance to take its pieces before they are flushed.
        self._is_resumed = bool(self._paused) and not self._is_resumed
        while self._paused:
            self._paused.pop().set()
        if self._is_resumed:
            return True
        self._in_round = False
        if self._buffer.unstored and self._stage == "open" and self._error is None:
            if self._storing is None:
                self._store_pieces()
            else:
                self._join_round()
        return False

    def _store_pieces(self) -> None:
        if self._storing is None:
            self._hurried, self._deltas = False, self._buffer.take()
            self._storing, self._stored = self._stored, Notifier()
            # Plain subscribers run in the context in which the reply began.
            self._context.copy().run(
                self._writer.store_behind, self._emit, self._deltas, self._tried
            )

    def _tried(self, is_stored: bool, error: Exception | None) -> None:
        tasks = self._writer.core.tasks
        if is_stored or error is not None:
            self._write_is_over(error)
        elif tasks.stopped:
            self._write_is_over(MisuseError("the bus is closed"))
        else:
            tasks.start(self._insist, inherit=True)

    async def _insist(self) -> None:
        error: Exception | None = MisuseError("the reply's write was cancelled")
        try:
            await self._writer.store(self._emit, self._deltas)
            error = None
        except Exception as failure:
            error = failure
        finally:
            self._write_is_over(error)

    def _write_is_over(self, error: Exception | None) -> None:
        assert self._storing is not None
        self._storing.notify()
        self._storing, self._error = None, error
        self._writer.session.skipped += len(self._deltas)
        if error is not None:
            self._stored.notify()
        elif self._hurried and self._stage == "open":
            self._store_pieces()

    async def _finish(self) -> None:
        try:
            if self._storing is not None:
                await self._storing.next().wait()
        except anyio.get_cancelled_exc_class():
            # A program that exits cancels every task before it leaves its blocks.
            self._cut_short = True
            self._writer.owe(partial(self._end, self._buffer.restate(), {}))
            raise
        else:
            await self._store_end()
        finally:
            self._error = self._error or MisuseError("the reply has ended")
            self._stored.notify()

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
        deltas = self._buffer.restate() if self._error else self._buffer.take(last=True)
        try:
            options: Options = {
                "source": self._source.replace(model=self.model),
                "stop_reason": optional_text(self.stop_reason, "stop_reason"),
                "metadata": freeze_mapping(self.metadata, "metadata"),
                "extra": freeze_mapping(self.extra, "extra"),
            }
        except InvalidValueError:
            await self._keep(deltas, {})  # What was streamed is still worth keeping.
            raise
        await self._keep(deltas, options)

    async def _keep(self, deltas: list[Delta], options: Options) -> None:
        ending = await self._writer.keep(partial(self._end, deltas, options))
        if ending is None:
            raise self._writer.lost()
        self._message = ending.message
        self._writer.said_nothing = not (ending.is_stored or ending.refusal or self._cut_short)
        if ending.refusal is not None:
            raise ending.refusal

    def _end(self, deltas: list[Delta], options: Options, state: AppState) -> Ending | None:
        root = state._root
        if self._writer.is_lost(root):
            return None
        if root.draft is not None and root.draft.id == self.id:
            self._ending = self._writer.fenced(state, self._close, deltas, options)
        return self._ending  # If the draft is gone, a try whose answer was lost has stored it.

    def _close(self, state: AppState, deltas: list[Delta], options: Options) -> Ending:
        self._emit(state, deltas)
        return close_reply(state, cut_short=self._cut_short, **options)


def _call(name: str, id: str | None) -> ToolUseBlock:
    return ToolUseBlock(name, id=id) if id else ToolUseBlock(name)
