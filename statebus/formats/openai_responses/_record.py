"""A Responses stream as a reply."""

import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from statebus import Block, Message, Reply, TextBlock, ThinkingBlock, ToolUseBlock, Turn
from statebus.formats._calls import cut_off, discarded, lacks_arguments
from statebus.formats._stream import Recorder, Stream, record_with, reported
from statebus.formats._wire import RESPONSES, as_list, as_object, note_of, noted, string
from statebus.formats.openai_responses._read import CALLS, PARAGRAPH, link_after, output_blocks

#: The calls to built-in tools that an app runs. They are opaque blocks.
BUILT_IN_CALLS = (
    *("shell_call", "local_shell_call", "apply_patch_call", "computer_call", "tool_search_call"),
    *("video_read_call", "video_metadata_call", "mcp_approval_request"),
)
#: The error codes of a response that was stopped for what it says, such as "bio_policy".
_BLOCKED = re.compile(r"policy|content_filter|invalid_prompt")


async def record(turn: Turn, stream: Stream, *, id: str | None = None) -> Message:
    """Stream one response into a reply of ``turn``, and return its message.

    ``stream`` is sync or async, gives dicts or the SDK's objects, and is closed at the end. If it
    breaks off or reports an error, what arrived is stored as interrupted and `StreamError` is
    raised. An empty reply is returned but not stored. ``id`` is the id to give the message.
    """
    return await record_with(_Recorder, turn, stream, id)


class _Recorder(Recorder):
    """Deltas keep viewers current. Each finished item then replaces the blocks that they built."""

    provider = "openai"

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self.done: dict[int, list[Block]] = {}
        self.ids: dict[int, object] = {}
        #: The items that the app has to run.
        self.calls: set[int] = set()
        #: Calls that ended with blank arguments or free text. They may turn out to be cut off.
        self.doubtful: set[int] = set()
        self.paragraphs: dict[int, object] = {}
        self.quiet: int | None = None

    async def feed(self, event: Mapping[str, Any]) -> None:
        kind = string(event, "type").removeprefix("response.")
        match kind:
            case "output_text.delta" | "refusal.delta":
                part = event["output_index"], event.get("content_index") or 0
                await self.reply.text(string(event, "delta"), part=part)
            case "function_call_arguments.delta" | "custom_tool_call_input.delta":
                await self.reply.arguments(string(event, "delta"), part=(event["output_index"], 0))
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                await self.think(event)
            case "output_item.added":
                await self.start(event["output_index"], as_object(event["item"], "'item'"))
            case "output_item.done":
                await self.close(event["output_index"], as_object(event["item"], "'item'"))
            case "created" | "completed" | "incomplete" | "failed":
                await self.update(kind, as_object(event["response"], "'response'"))
            case "error":
                self.fail(event.get("error") or event)

    def fail(self, error: object) -> NoReturn:
        self.error_code = error.get("code") if isinstance(error, Mapping) else None
        raise reported(error)

    async def end(self, *, whole: bool) -> None:
        if _BLOCKED.search(str(self.error_code)):
            await self.discard([(index, 0) for index in self.calls], str(self.error_code))

    async def think(self, event: Mapping[str, Any]) -> None:
        index, piece = event["output_index"], string(event, "delta")
        paragraph = event.get("summary_index"), event.get("content_index")
        if self.paragraphs.get(index, paragraph) != paragraph:
            piece = PARAGRAPH + piece
        self.paragraphs[index] = paragraph
        await self.reply.thinking(piece, part=(index, 0))

    async def start(self, index: int, item: Mapping[str, Any]) -> None:
        await self.close_doubtful(before=index)
        if self.quiet is not None and self.reply.current((self.quiet, 0)) is None:
            # The item before is still open and has shown nothing. This holds its place.
            await self.reply.block(ThinkingBlock(""), part=(self.quiet, 0))
        self.quiet = None if item.get("type") == "message" else index
        self.ids[index] = item.get("id")
        if item.get("type") in CALLS:
            name, call_id = string(item, "name"), string(item, "call_id")
            self.calls.add(index)
            await self.reply.start_call(name, id=call_id, part=(index, 0))

    async def close(self, index: int, item: Mapping[str, Any]) -> None:
        self.ids[index] = item.get("id")
        if item.get("type") == "message" and not item.get("content"):
            return
        before = self.done.get(index - 1)
        blocks = output_blocks(item, link_after(before[-1] if before else None), set())
        first = blocks[0]
        unfinished = item.get("status") == "incomplete"
        if isinstance(first, ToolUseBlock):
            self.calls.add(index)
            unfinished |= item.get("status") == "in_progress" and lacks_arguments(first)
            blocks = [cut_off(first)] if unfinished else blocks
        elif item.get("type") in BUILT_IN_CALLS:
            self.calls.add(index)
            blocks = [discarded(first, "incomplete")] if unfinished else blocks
        if blocks == self.done.get(index):
            return
        self.done[index] = blocks
        self.doubtful.discard(index)
        await self.close_doubtful(before=index)
        if isinstance(first, ToolUseBlock) and not unfinished and lacks_arguments(first):
            self.doubtful.add(index)
            if self.reply.current((index, 0)) is None:
                await self.reply.start_call(first.name, id=first.id, part=(index, 0))
            return
        for number, block in enumerate(blocks):
            if not isinstance(block, TextBlock) or block.text:
                await self.reply.block(block, part=(index, number))

    async def close_doubtful(self, *, before: float = math.inf, whole: bool = True) -> None:
        for index in [index for index in self.doubtful if index < before]:
            self.doubtful.remove(index)
            call = self.done[index][0]
            assert isinstance(call, ToolUseBlock)
            await self.reply.block(call if whole else cut_off(call), part=(index, 0))

    async def update(self, kind: str, response: Mapping[str, Any]) -> None:
        if response.get("model"):
            self.reply.model = string(response, "model")
        if response.get("id"):
            self.reply.extra = noted(RESPONSES, response_id=string(response, "id"))
        if response.get("usage"):
            await self.count(response["usage"])
        if kind == "failed":
            self.fail(response.get("error") or "that the response failed")
        if kind != "created":
            await self.finish(kind, response)

    async def finish(self, status: str, response: Mapping[str, Any]) -> None:
        # The last event has the last word, but a proxy may list fewer items than it streamed.
        places = {item_id: index for index, item_id in self.ids.items() if item_id}
        for position, entry in enumerate(as_list(response.get("output") or [], "'output'")):
            item = as_object(entry, "an item")
            if item.get("id") in places:
                await self.close(places[item["id"]], item)
            elif position not in self.done:
                await self.close(position, item)
        details = as_object(response.get("incomplete_details") or {}, "'incomplete_details'")
        self.reply.stop_reason = string(details, "reason") if details.get("reason") else status
        await self.settle_calls(whole=status == "completed")
        self.finished = True

    async def settle_calls(self, *, whole: bool) -> None:
        notes = [note_of(block, RESPONSES) for blocks in self.done.values() for block in blocks]
        refused = any(note.get("type") == "refusal" for note in notes)
        if refused or self.reply.stop_reason == "content_filter":
            parts = [(index, 0) for index in self.calls]
            await self.discard(parts, "refusal" if refused else "content_filter")
            return
        await self.close_doubtful(whole=whole)
        for index in () if whole else self.calls - self.done.keys():
            if isinstance(call := self.reply.current((index, 0)), ToolUseBlock):
                await self.reply.block(cut_off(call), part=(index, 0))
