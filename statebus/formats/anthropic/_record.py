"""An Anthropic stream as a reply."""

from collections.abc import Mapping
from typing import Any

from statebus import Block, Message, OpaqueBlock, Reply, ToolUseBlock, Turn
from statebus.errors import FormatError
from statebus.formats._calls import cut_off
from statebus.formats._stream import Recorder, Stream, record_with, reported
from statebus.formats._wire import ANTHROPIC, Json, as_object, noted, other_fields, string
from statebus.formats.anthropic._endings import CUT, VOID
from statebus.formats.anthropic._read import read_block
from statebus.values import freeze

#: The field of each delta that holds a piece of text.
_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


async def record(turn: Turn, stream: Stream, *, id: str | None = None) -> Message:
    """Stream one response into a reply of ``turn``, and return its message.

    ``stream`` is sync or async, gives dicts or the SDK's objects, and is closed at the end. If it
    breaks off or reports an error, what arrived is stored as interrupted and `StreamError` is
    raised. An empty reply is returned but not stored. ``id`` is the id to give the message.
    """
    return await record_with(_Recorder, turn, stream, id)


class _Open:
    """A block that has started. It names its part of the reply, since an index can come again."""

    def __init__(self, start: Mapping[str, Any]) -> None:
        self.kind = string(start, "type")
        self.data = {k: v for k, v in other_fields(start, ()).items() if v is not None}
        self.pieces: list[str] = []

    def closed(self, *, whole: bool) -> Block | None:
        """Return the finished block, or None if the reply has all that is worth keeping."""
        data, text = self.data, "".join(self.pieces)
        if self.kind == "text":
            has_more = text and data.keys() - {"type", "text"}
            return read_block(data | {"text": text}) if has_more else None
        if self.kind == "thinking":
            return read_block(data | {"thinking": text}) if data.get("signature") else None
        block = read_block({"input": {}} | data if self.kind == "tool_use" else data)
        if isinstance(block, ToolUseBlock):
            call = block.with_arguments(text) if text else block
            if call.input_error:
                return call
            return call.replace(arguments=None) if whole else cut_off(call)
        if not isinstance(block, OpaqueBlock):
            raise FormatError(f"a reply cannot hold a {self.kind} block")
        server_call = ToolUseBlock(self.kind).with_arguments(text)
        if server_call.input_error or not whole:
            return None
        return read_block(data | {"input": server_call.input}) if text else block


class _Recorder(Recorder):
    provider = "anthropic"

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self.open: dict[object, _Open] = {}
        self.calls: list[_Open] = []
        #: A call that stopped with no arguments. What comes next shows whether it was cut off.
        self.doubtful: _Open | None = None
        self.usage: Json = {}
        self.details: Json = {}

    async def feed(self, event: Mapping[str, Any]) -> None:
        match string(event, "type"):
            case "content_block_delta":
                await self.extend(self.block_of(event), as_object(event["delta"], "'delta'"))
            case "content_block_start":
                await self.start(event["index"], as_object(event["content_block"], "the block"))
            case "content_block_stop":
                await self.stop(self.block_of(event), whole=not event.get("incomplete"))
                del self.open[event["index"]]
            case "message_start":
                await self.begin(as_object(event["message"], "'message'"))
            case "message_delta":
                await self.update(as_object(event["delta"], "'delta'"), event.get("usage"))
            case "message_stop":
                # Of a block that never stopped, the arguments show whether it is whole.
                for block in self.open.values():
                    await self.stop(block, whole=bool(block.pieces))
                await self.settle_calls()
                self.finished = True
            case "error":
                raise reported(event.get("error"))

    def block_of(self, event: Mapping[str, Any]) -> _Open:
        if event["index"] not in self.open:
            raise FormatError(f"block {event['index']!r:.60} is not open")
        return self.open[event["index"]]

    async def begin(self, message: Mapping[str, Any]) -> None:
        if message.get("model") is not None:
            self.reply.model = string(message, "model")
        # A call made from the code execution tool arrives whole, here.
        for entry in message.get("content") or ():
            block = _Open(as_object(entry, "a block"))
            await self.enter(block)
            await self.reply.block(read_block(as_object(entry, "a block")), part=block)
        await self.update(message, message.get("usage"))

    async def update(self, fields: Mapping[str, Any], usage: object) -> None:
        if fields.get("stop_reason") is not None:
            self.reply.stop_reason = string(fields, "stop_reason")
            await self.settle_calls()
        for key in ("stop_details", "stop_sequence", "container"):
            if fields.get(key) is not None:
                self.details |= other_fields({key: fields[key]}, ())
        self.reply.extra = freeze(noted(ANTHROPIC, list=True, **self.details))
        if usage:
            self.usage |= {k: v for k, v in as_object(usage, "'usage'").items() if v is not None}
            await self.count(self.usage)

    async def settle_calls(self) -> None:
        """Act on the stop reason, which comes after the calls that it applies to."""
        reason = self.reply.stop_reason
        if reason in VOID:
            await self.discard_calls(str(reason))
        await self.close_doubtful(whole=reason not in CUT)

    async def close_doubtful(self, *, whole: bool) -> None:
        block, self.doubtful = self.doubtful, None
        if block and (closed := block.closed(whole=whole)):
            await self.reply.block(closed, part=block)

    async def enter(self, block: _Open) -> None:
        if block.kind == "fallback":
            await self.discard_calls("fallback")
            self.reply.model = string(as_object(block.data.get("to"), "'to'"), "model")
        await self.close_doubtful(whole=True)
        if block.kind == "tool_use":
            self.calls.append(block)

    async def discard_calls(self, reason: str) -> None:
        self.doubtful = None
        self.open = {index: block for index, block in self.open.items() if block not in self.calls}
        await self.discard(self.calls, reason)

    async def start(self, index: object, data: Mapping[str, Any]) -> None:
        if index in self.open:
            await self.stop(self.open[index], whole=False)
        block = _Open(data)
        await self.enter(block)
        self.open[index] = block
        if block.kind == "tool_use":
            await self.reply.start_call(string(data, "name"), id=string(data, "id"), part=block)
        elif block.kind in ("text", "thinking") and data.get(block.kind):
            await self.append(block, string(data, block.kind))

    async def extend(self, block: _Open, delta: Mapping[str, Any]) -> None:
        kind = string(delta, "type")
        if kind in _PIECES:
            await self.append(block, string(delta, _PIECES[kind]))
        elif kind == "citations_delta":
            citation = as_object(delta["citation"], "'citation'")
            block.data.setdefault("citations", []).append(citation)
        elif kind in ("signature_delta", "compaction_delta"):
            block.data |= other_fields(delta, ("type",))

    async def append(self, block: _Open, piece: str) -> None:
        if not piece:
            return
        block.pieces.append(piece)
        if block.kind == "text":
            await self.reply.text(piece, part=block)
        elif block.kind == "thinking":
            await self.reply.thinking(piece, part=block)
        elif block.kind == "tool_use":
            await self.reply.arguments(piece, part=block)

    async def stop(self, block: _Open, *, whole: bool) -> None:
        has_input = block.data.get("input") or "".join(block.pieces).strip()
        if whole and block.kind == "tool_use" and not has_input:
            await self.close_doubtful(whole=True)
            self.doubtful = block
        elif closed := block.closed(whole=whole):
            await self.reply.block(closed, part=block)
