"""A framework's replies, which may overlap and which end with a message that it gives.

A session has one draft. So the oldest open reply streams, and each other one gathers its pieces
until it takes over or ends.
"""

from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import TypeVar

from statebus._engine.turn.buffer import Delta
from statebus._engine.turn.reply import Reply
from statebus._engine.turn.writer import TurnWriter
from statebus._model.blocks import ToolUseBlock, with_key
from statebus._model.message import Message, Options
from statebus._state.reply import Ending, end_draft, is_empty
from statebus._state.reporting import put_message
from statebus._state.state import AppState
from statebus._state.subscribers import logger
from statebus.errors import RefusedError, StateBusError, TurnLostError

T = TypeVar("T")
Then = Callable[[AppState, Message | None], object]


class HostedReply(Reply):
    """Its pieces are only a view, so one that cannot be shown is no reason to fail the run."""

    _given: Message | None = None
    _then: Then | None = None
    _has_then_failed = False
    can_stream = True

    @property
    def is_streaming(self) -> bool:
        return self._stage == "open"

    async def put(self, kind: str, piece: str, part: Hashable, call_id: str | None = None) -> None:
        """``kind`` is text, thinking or arguments, or call with the tool's name as the piece."""
        try:
            if self.is_streaming and kind == "call":
                await self.start_call(piece, call_id, part)
            elif self.is_streaming:
                if self._append(kind, piece, part):
                    await self._catch_up()
            elif kind == "call":
                self._buffer.put(self._keyed_call(piece, call_id), part, unfinished=True)
            else:
                self._buffer.append(kind, piece, part)
        except StateBusError as error:
            self._complain(error)

    async def take_over(self) -> None:
        try:
            await self.__aenter__()
            if self._buffer.unstored:
                await self._flush()
        except StateBusError as error:
            self._complain(error)

    def _complain(self, error: StateBusError) -> None:
        if self.can_stream and not isinstance(error, TurnLostError):
            logger.warning("reply %r is not shown as it streams: %s", self.id, error)
        self.can_stream = False

    async def end(self, message: Message | None, then: Then | None) -> Message | None:
        self._then = then
        self._given = message and self._fitted(message)
        if self.is_streaming:
            await self.__aexit__(None, None, None)
            return None if is_empty(self.message.content) else self.message
        stored, refusal = await self._or_cut_off(
            lambda: self._writer.store(self._add_whole, self._given or self._so_far())
        )
        if refusal is not None:
            raise refusal
        return stored

    async def _keep(self, deltas: list[Delta], options: Options) -> None:
        await self._or_cut_off(partial(super()._keep, deltas, options))

    async def _or_cut_off(self, store: Callable[[], Awaitable[T]]) -> T:
        """An error in ``then`` undoes the whole commit, so the pieces are stored without it."""
        try:
            return await store()
        except Exception:
            if self._has_then_failed:
                self._given = self._then = None
                await store()
            raise

    def _call_then(self, state: AppState, stored: Message | None) -> None:
        if self._then is not None:
            self._has_then_failed = True
            self._then(state, stored)
            self._has_then_failed = False

    def _fitted(self, message: Message) -> Message:
        """Viewers know the reply by its id, and its calls by their keys."""
        keys = {b.id: b.key for b in self._buffer.blocks() if isinstance(b, ToolUseBlock)}
        content = [
            with_key(block, keys.pop(block.id, "")) if isinstance(block, ToolUseBlock) else block
            for block in message.content
        ]
        given = message.source
        source = given.replace(
            provider=given.provider or self._source.provider, model=given.model or self.model
        )
        return message.replace(id=self.id, content=content, source=source)

    def _so_far(self) -> Message:
        blocks = [block for block in self._buffer.blocks() if not isinstance(block, ToolUseBlock)]
        return Message.assistant(blocks, id=self.id, source=self._source, interrupted=True)

    def _add_whole(
        self, state: AppState, message: Message
    ) -> tuple[Message | None, RefusedError | None]:
        stored = refusal = None
        try:
            stored = None if is_empty(message.content) else put_message(state, message)
        except RefusedError as error:
            refusal = error
        if stored is None and message.usage is not None:
            state.record_usage(message.usage)
        if refusal is None:
            self._call_then(state, stored)
        return stored, refusal

    def _close(self, state: AppState, deltas: list[Delta], options: Options) -> Ending:
        if self._given is None:
            self._cut_short = True
            ending = super()._close(state, deltas, options)
        else:
            self._emit(state, deltas)
            ending = end_draft(state, self._given)
        if ending.refusal is None:
            self._call_then(state, ending.message if ending.is_stored else None)
        return ending


class Replies:
    """The open replies of one run, oldest first."""

    def __init__(self, writer: TurnWriter) -> None:
        self._writer = writer
        self.open: dict[object, HostedReply] = {}

    async def begin(self, name: object, id: str, provider: str | None, model: str | None) -> None:
        self.open[name] = HostedReply(self._writer, id, provider, model)
        await self._stream_next()

    async def end(self, name: object, message: Message | None, then: Then | None) -> Message | None:
        try:
            return await self.open.pop(name).end(message, then)
        finally:
            await self._stream_next()

    async def end_all(self) -> None:
        """Keep what each has so far."""
        replies, self.open = self.open, {}
        for reply in replies.values():
            try:
                await reply.end(None, None)
            except (RefusedError, TurnLostError):
                pass
            except StateBusError as error:
                logger.warning("the end of reply %r is not stored: %s", reply.id, error)

    async def _stream_next(self) -> None:
        for reply in self.open.values():
            if self._writer.replying:
                return
            if reply.can_stream:
                await reply.take_over()
