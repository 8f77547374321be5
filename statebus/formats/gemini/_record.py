"""A Gemini stream as a reply."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

import anyio

from statebus import Message, Reply, ToolUseBlock, Turn
from statebus.formats._calls import cut_off
from statebus.formats._stream import Recorder, Stream, record_with, reported
from statebus.formats._wire import GEMINI, Json, as_list, as_object, noted, other_fields, string
from statebus.formats.gemini._paths import steps_of
from statebus.formats.gemini._read import SIGNATURE, read_part
from statebus.formats.gemini._spelling import respelled
from statebus.values import freeze

_CUT = ("MAX_TOKENS", "CONTINUATION")
#: The finish reasons after which a call may run. Each other one is a block or a failure.
_CALLS_STAND = ("STOP", *_CUT)
_UNSET = (
    None,
    "",
    "FINISH_REASON_UNSPECIFIED",
    "BLOCKED_REASON_UNSPECIFIED",
    "BLOCK_REASON_UNSPECIFIED",
)
#: How many chunks that have already arrived are read and dropped when a stream is closed.
_MOST_BUFFERED = 1000


async def record(turn: Turn, stream: Stream, *, id: str | None = None) -> Message:
    """Stream candidate 0 of one response into a reply of ``turn``, and return its message.

    ``stream`` is sync or async, gives dicts or the SDK's objects, and is closed at the end. If it
    breaks off or reports an error, what arrived is stored as interrupted and `StreamError` is
    raised. An empty reply is returned but not stored. ``id`` is the id to give the message.
    """
    if isinstance(stream, AsyncGenerator):
        stream = _hanging_up(stream)
    return await record_with(_Recorder, turn, stream, id)


async def _hanging_up(stream: AsyncGenerator[Any, None]) -> AsyncIterator[Any]:
    """Make closing a stream end its connection, so that a stopped reply is not paid for.

    The SDK nests generators, and closing the outer one leaves the inner ones open. A cancelled read
    unwinds them all, once the chunks that had already arrived are out of the way.
    """
    async with aclosing(stream):
        try:
            async for chunk in stream:
                yield chunk
        except GeneratorExit:
            with anyio.CancelScope() as scope:
                scope.cancel()
                for _ in range(_MOST_BUFFERED):
                    await anext(stream, None)
            raise


class _Text:
    """Text or thought that arrives as several parts. A signature ends it."""

    def __init__(self, thought: bool) -> None:
        self.thought = thought
        self.pieces: list[str] = []
        self.fields: Json = {}


class _Call:
    """A call. Vertex AI can send its arguments in pieces, each addressed by a JSON path."""

    def __init__(self) -> None:
        self.id = ToolUseBlock("").id
        self.fields: Json = {}
        self.call: Json = {}
        self.unfinished_paths: set[str] = set()

    def add(self, part: Json) -> None:
        call = as_object(part["functionCall"], "'functionCall'")
        self.fields |= other_fields(part, ("functionCall",))
        self.call |= other_fields(call, ("partialArgs", "willContinue"))
        for piece in as_list(call.get("partialArgs", []), "'partialArgs'"):
            self.add_argument(as_object(piece, "a partial argument"))

    def add_argument(self, piece: Mapping[str, Any]) -> None:
        path = string(piece, "jsonPath")
        steps = steps_of(path)
        holder = self.call.setdefault("args", {})
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            empty: object = None if following is None else [] if type(following) is int else {}
            if isinstance(holder, dict):
                holder.setdefault(step, empty)
            elif step == len(holder):
                holder.append(empty)
            holder = holder if following is None else holder[step]
        value = piece.get("stringValue", piece.get("numberValue", piece.get("boolValue")))
        if path in self.unfinished_paths:
            value = holder[steps[-1]] + (value or "")
        # The SDK makes every number a float.
        holder[steps[-1]] = int(value) if type(value) is float and value.is_integer() else value
        self.unfinished_paths.discard(path)
        if piece.get("willContinue"):
            self.unfinished_paths.add(path)

    def block(self) -> ToolUseBlock:
        block = read_part({"functionCall": self.call, **self.fields})
        assert isinstance(block, ToolUseBlock)
        return block if self.call.get("id") else block.replace(id=self.id)


class _Recorder(Recorder):
    provider = "gemini"

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self.text: _Text | None = None
        self.calls: list[_Call] = []
        self.open_call: _Call | None = None
        self.details: Json = {}

    def wants_more(self) -> bool:
        # Usage may come after the finish reason.
        return True

    async def feed(self, event: Mapping[str, Any]) -> None:
        chunk = respelled(event, "an event")
        if chunk.get("error"):
            raise reported(chunk["error"])
        if chunk.get("modelVersion"):
            self.reply.model = string(chunk, "modelVersion")
        feedback = as_object(chunk.get("promptFeedback", {}), "'promptFeedback'")
        if feedback.get("blockReason") not in _UNSET:
            self.note({"promptFeedback": feedback})
            await self.finish(string(feedback, "blockReason"))
        for entry in as_list(chunk.get("candidates", []), "'candidates'"):
            candidate = as_object(entry, "a candidate")
            if not candidate.get("index"):
                await self.extend(candidate)
        usage = as_object(chunk.get("usageMetadata", {}), "'usageMetadata'")
        if any(key.endswith("Count") for key in usage):
            await self.count(usage)

    def note(self, details: Json) -> None:
        """Keep sources, safety ratings and the like. They are never sent back."""
        self.details |= details
        self.reply.extra = freeze(noted(GEMINI, output=self.details))

    async def extend(self, candidate: Mapping[str, Any]) -> None:
        content = as_object(candidate.get("content", {}), "'content'")
        for entry in as_list(content.get("parts", []), "'parts'"):
            part = dict(as_object(entry, "a part"))
            if "functionCall" in part:
                self.text = None
                await self.extend_call(part)
            elif "text" in part:
                await self.extend_text(part)
            elif part:
                self.text = None
                await self.reply.block(read_part(part))
        if details := other_fields(candidate, ("content", "index", "finishReason")):
            self.note(details)
        if candidate.get("finishReason") not in _UNSET:
            await self.finish(string(candidate, "finishReason"))

    async def extend_text(self, part: Json) -> None:
        piece, thought = string(part, "text"), bool(part.get("thought"))
        fields = other_fields(part, ("text", "thought"))
        if not (piece or fields):
            return
        text = self.text
        if text is None or text.thought != thought or SIGNATURE in text.fields:
            text = self.text = _Text(thought)
        text.pieces.append(piece)
        await (self.reply.thinking if thought else self.reply.text)(piece, part=text)
        # A thought gets its note at once, so that it is known as Gemini's however the stream ends.
        if fields or (thought and len(text.pieces) == 1):
            text.fields |= fields
            whole = {"text": "".join(text.pieces), **text.fields}
            block = read_part(whole | {"thought": True} if thought else whole)
            await self.reply.block(block, part=text)

    async def extend_call(self, part: Json) -> None:
        given = as_object(part["functionCall"], "'functionCall'")
        if given.get("name"):
            await self.cut_open_call()
        elif not (given or self.open_call):
            return
        call = self.open_call or _Call()
        call.add(part)
        if call is not self.open_call:
            self.calls.append(call)
            if given.get("willContinue"):
                await self.reply.start_call(call.block().name, id=call.block().id, part=call)
        self.open_call = call if given.get("willContinue") else None
        if self.open_call is None:
            await self.reply.block(call.block(), part=call)

    async def cut_open_call(self) -> None:
        if call := self.open_call:
            self.open_call = None
            await self.reply.block(cut_off(call.block()), part=call)

    async def finish(self, reason: str) -> None:
        self.reply.stop_reason, self.finished = reason, True
        if reason in _CUT and self.calls and not self.calls[-1].call.get("args"):
            self.open_call = self.calls[-1]
        await self.end(whole=True)

    async def end(self, *, whole: bool) -> None:
        if not self.finished:
            return
        await self.cut_open_call()
        if self.reply.stop_reason not in _CALLS_STAND:
            await self.discard(self.calls, str(self.reply.stop_reason))
