"""What one run writes: its tokens, the views of its messages, and its history.

A piece is shown before it is stored, and takes on whatever a guard made of its view. So the model,
the tools and the records all get the guarded version.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec

from pydantic_ai import messages as ai

from statebus import Message, Source
from statebus.errors import StateBusError
from statebus.integrations.kit import Run, RunReply, put_message
from statebus.integrations.pydantic_ai._files import for_transcript, from_transcript
from statebus.integrations.pydantic_ai._history import History, last_response, trailing_parts
from statebus.integrations.pydantic_ai._records import View
from statebus.integrations.pydantic_ai._views import Piece, revise, view_of

P = ParamSpec("P")
Step = Callable[Concatenate["Writer", P], Coroutine[Any, Any, None]]


def _whole(step: Step[P]) -> Step[P]:
    """Take steps one at a time, and finish each even if the run is cancelled meanwhile."""

    async def locked(self: "Writer", /, *args: P.args, **kwargs: P.kwargs) -> None:
        async with self._lock:
            if self._failure is not None:  # What a guard refused must not reach a record.
                raise self._failure
            try:
                await step(self, *args, **kwargs)
            except StateBusError as error:
                self._failure = error
                raise

    @functools.wraps(step)
    async def shielded(self: "Writer", /, *args: P.args, **kwargs: P.kwargs) -> None:
        task = asyncio.create_task(locked(self, *args, **kwargs))
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(task)

    return shielded


class Writer:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.history = History({})
        self._lock = asyncio.Lock()
        self._failure: StateBusError | None = None
        self._reply: RunReply | None = None
        #: A part that starts again at an index, as after a fallback, is another part.
        self._parts: dict[int, object] = {}

    @property
    def is_replying(self) -> bool:
        return self._reply is not None

    async def read(self) -> list[ai.ModelMessage]:
        self.history = await self.run.call(lambda turn: History.read(turn.session))
        return list(self.history.messages)

    def begin_reply(self, provider: str, model: str) -> None:
        if self._reply is None:
            self._reply = self.run.reply(provider=provider, model=model)

    def stream(self, event: ai.PartStartEvent | ai.PartDeltaEvent) -> None:
        if (reply := self._reply) is None:
            return
        is_start = isinstance(event, ai.PartStartEvent)
        if is_start:
            self._parts[event.index] = object()
        part = self._parts.get(event.index)
        match event.part if isinstance(event, ai.PartStartEvent) else event.delta:
            case ai.TextPart(content=text) | ai.TextPartDelta(content_delta=text) if text:
                reply.text(text, part)
            case ai.ThinkingPart(content=text) | ai.ThinkingPartDelta(content_delta=str(text)) if (
                text
            ):
                reply.thinking(text, part)
            case ai.ToolCallPart(args=args) as call:
                reply.start_call(call.tool_name, call.tool_call_id, part)
                if args:
                    reply.arguments(
                        args if isinstance(args, str) else call.args_as_json_str(), part
                    )
            case ai.ToolCallPartDelta(args_delta=str(text)) if part is not None:
                reply.arguments(text, part)
            case ai.NativeToolCallPart():
                del self._parts[event.index]  # It is shown once the reply is whole.

    @_whole
    async def show(self, pieces: Iterable[Piece], prompt: object = None) -> None:
        """Show the pieces that are new. After a result, only ``prompt`` is from the user."""
        after_tools = False
        for piece in pieces:
            after_tools = after_tools or isinstance(piece, ai.ToolReturnPart)
            is_tools = (
                after_tools and isinstance(piece, ai.UserPromptPart) and piece.content != prompt
            )
            await self._show(piece, Source("tool") if is_tools else None)

    @_whole
    async def save(self, messages: Sequence[ai.ModelMessage]) -> None:
        """End the reply, show the results that follow it, and store the history."""
        await self._end_reply(messages)
        for part in trailing_parts(messages):
            if isinstance(part, ai.ToolReturnPart):
                await self._show(part, None)
        if write := self.history.changes(messages):
            await self.run.update(write)

    @_whole
    async def end_reply(self, messages: Sequence[ai.ModelMessage]) -> None:
        await self._end_reply(messages)

    @_whole
    async def follow_edit(self, message_id: str) -> None:
        """Bring a response up to date with its view, whose arguments an approval may change."""
        if (found := self.history.piece_of(message_id)) and (now := await self.stored(message_id)):
            response, view = found
            if now.content != view.message.content:
                revise(response, now)
                self.history.link(response, View(view.key, now))

    async def stored(self, message_id: str) -> Message | None:
        message = await self.run.update(lambda state: state.find_message(message_id))
        return message and await self.run.call(lambda t: from_transcript(t.session, message))

    async def _end_reply(self, messages: Sequence[ai.ModelMessage]) -> None:
        reply, self._reply = self._reply, None
        if reply is None:
            return
        response = messages[place] if (place := last_response(messages)) >= 0 else None
        if isinstance(response, ai.ModelResponse) and not self.history.knows(response):
            await self._put(response, view_of(response), reply.end)
        else:
            await reply.end()

    async def _show(self, piece: Piece, source: Source | None) -> None:
        if not self.history.knows(piece):
            view = view_of(piece)
            view = view and view.replace(source=source or view.source, usage=None)
            await self._put(
                piece, view, lambda it: self.run.update(lambda state: put_message(state, it))
            )

    async def _put(
        self, piece: Piece, view: Message | None, store: Callable[[Message], Any]
    ) -> None:
        if view is None:
            self.history.link(piece, None)
            return
        sent = await self.run.call(lambda turn: for_transcript(turn.session, view))
        stored: Message | None = await store(sent)
        if stored is None:
            self.history.link(piece, None)
            return
        content = view.content
        if stored.content != sent.content:
            changed = await self.run.call(lambda turn: from_transcript(turn.session, stored))
            revise(piece, changed)
            content = changed.content
        self.history.link(piece, View(stored.id, stored.replace(content=content)))
