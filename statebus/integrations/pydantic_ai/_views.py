"""Between Pydantic AI's messages and their views, which are the messages of the transcript.

A response has one view. A request has one for each prompt, tool result and retry in it. In this
module all binary content is an `ImageBlock` in Pydantic's URL-safe base64; `_files` changes that.
"""

import base64
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_ai import messages as ai
from pydantic_core import from_json, to_json

from statebus import (
    Block,
    ImageBlock,
    Message,
    OpaqueBlock,
    Source,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Usage,
    thaw,
)

#: What can have a view.
Piece = ai.ModelResponse | ai.ModelRequestPart

CUT_OFF = ("interrupted", "incomplete")
NATIVE_CALL, NATIVE_RESULT, _FILE_URL = "native_tool_call", "native_tool_result", "file_url"
_ERROR_TYPES = {"denied": "denied", "interrupted": "interrupted", "skipped": "not_run"}
_OUTCOMES: dict[str | None, Any] = {
    "denied": "denied",
    "interrupted": "interrupted",
    "outcome_unknown": "interrupted",
    "not_run": "interrupted",
}
_URLS = {"audio": ai.AudioUrl, "video": ai.VideoUrl, "document": ai.DocumentUrl}


def pieces_of(message: ai.ModelMessage) -> Sequence[Piece]:
    return [message] if isinstance(message, ai.ModelResponse) else message.parts


def view_of(piece: Piece) -> Message | None:
    """Return what people see of a piece, or None if it is only for the model."""
    match piece:
        case ai.ModelResponse():
            return Message.assistant(
                _blocks(piece.parts),
                source=Source("model", provider=piece.provider_name, model=piece.model_name),
                usage=_usage(piece),
                stop_reason=piece.finish_reason,
                interrupted=piece.state in CUT_OFF,
            )
        case ai.UserPromptPart():
            return Message.user(_blocks(_items(piece.content)))
        case ai.RetryFeedbackPart():
            return Message.user(piece.model_response(), source=Source("system"))
        case ai.ToolReturnPart():
            text, failed = piece.model_response_str(wrap_if_error=False), piece.outcome != "success"
            content = _blocks([text, *piece.files]) if piece.files else text
            error_type = _ERROR_TYPES.get(piece.outcome, "error") if failed else None
            return Message.tool_result(piece.tool_call_id, content, failed, error_type=error_type)
    return None


def message_of(view: Message, tool_name: str) -> ai.ModelMessage:
    """Convert a message that has no record. ``tool_name`` is for one that holds a result."""
    part: ai.ModelRequestPart
    if view.role == "assistant":
        # Responses that name no model would be merged, and one of them lose its view.
        response = ai.ModelResponse(
            [],
            model_name=view.source.model or "",
            timestamp=view.timestamp,
            state="interrupted" if view.interrupted else "complete",
        )
        revise(response, view)
        return response
    if view.role == "system":
        part = ai.SystemPromptPart(view.text, timestamp=view.timestamp)
    elif view.tool_results:
        call_id = view.tool_results[0].tool_use_id
        part = ai.ToolReturnPart(tool_name, "", call_id, timestamp=view.timestamp)
    else:
        part = ai.UserPromptPart("", timestamp=view.timestamp)
    revise(part, view)
    return ai.ModelRequest([part], timestamp=view.timestamp)


def revise(piece: Piece, view: Message) -> None:
    """Make a piece say what its view says. What the two already agree on is kept as it is."""
    match piece:
        case ai.ModelResponse():
            _revise_arguments(piece, view)
            piece.parts = _revised(piece.parts, view.content, _part_of)
        case ai.UserPromptPart():
            items = _revised(_items(piece.content), view.content, _item_of)
            piece.content = view.text if all(type(item) is str for item in items) else items
        case ai.ToolReturnPart() if view.tool_results:
            result = view.tool_results[0]
            piece.content = content_of(result)
            if not result.is_error:
                piece.outcome = "success"
            elif piece.outcome == "success":
                piece.outcome = _OUTCOMES.get(result.error_type, "failed")
        case ai.ToolReturnPart() | ai.RetryFeedbackPart() | ai.SystemPromptPart():
            piece.content = view.text


def content_of(result: ToolResultBlock) -> Any:
    if isinstance(result.content, str):
        return result.content
    return _revised([], result.content, _item_of)


def plain(value: object) -> Any:
    return from_json(to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=repr))


def _usage(response: ai.ModelResponse) -> Usage:
    usage = response.usage
    return Usage(
        usage.input_tokens,
        usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens,
    )


def _items(content: str | Sequence[ai.UserContent]) -> Sequence[ai.UserContent]:
    return [content] if isinstance(content, str) else content


def _blocks(items: Iterable[object]) -> list[Block]:
    return [block for item in items if (block := _block_of(item))]


def _block_of(item: object) -> Block | None:
    """Convert a part of a response, or an item of a prompt or of a tool's result."""
    match item:
        case str(text) | ai.TextContent(content=text) | ai.TextPart(content=text) if text:
            return TextBlock(text)
        case ai.ThinkingPart() if item.content:
            return ThinkingBlock(item.content)
        case ai.ToolCallPart():
            call = ToolUseBlock(item.tool_name, id=item.tool_call_id)
            if isinstance(item.args, str):
                return call.with_arguments(item.args)
            return call.replace(input=plain(item.args or {}))
        case ai.NativeToolCallPart():
            fields = {"id": item.tool_call_id, "name": item.tool_name, "args": plain(item.args)}
            return OpaqueBlock(NATIVE_CALL, extra=fields)
        case ai.NativeToolReturnPart():
            fields = {"id": item.tool_call_id, "name": item.tool_name}
            return OpaqueBlock(NATIVE_RESULT, extra=fields | {"content": plain(item.content)})
        case ai.FilePart():
            return _block_of(item.content)
        case ai.BinaryContent():
            data = base64.urlsafe_b64encode(item.data).decode()
            return ImageBlock(data=data, media_type=item.media_type)
        case ai.ImageUrl():
            return ImageBlock(item.url)
        case ai.FileUrl():
            kind = next((name for name, cls in _URLS.items() if isinstance(item, cls)), "document")
            return OpaqueBlock(_FILE_URL, extra={"url": item.url, "kind": kind})
    return None


def _item_of(block: Block) -> Any:
    match block:
        case TextBlock():
            return block.text
        case ImageBlock(data=str(data), media_type=str(media_type)):
            with suppress(ValueError):
                content = ai.BinaryContent(base64.urlsafe_b64decode(data), media_type=media_type)
                return ai.BinaryContent.narrow_type(content)
        case ImageBlock(url=str(url)):
            return ai.ImageUrl(url, media_type=block.media_type)
        case OpaqueBlock(extra={"url": str(url), "kind": str(kind)}) if block.type == _FILE_URL:
            return _URLS.get(kind, ai.DocumentUrl)(url)
    return None


def _part_of(block: Block) -> Any:
    match block:
        case TextBlock() if block.text:
            return ai.TextPart(block.text)
        case ThinkingBlock() if block.thinking:
            return ai.ThinkingPart(block.thinking)
        case ToolUseBlock():
            return ai.ToolCallPart(block.name, _arguments(block), block.id)
        case ImageBlock() if isinstance(item := _item_of(block), ai.BinaryContent):
            return ai.FilePart(item)
    return None


def _arguments(call: ToolUseBlock) -> Any:
    return thaw(call.input) if call.arguments is None else call.arguments


def _revise_arguments(response: ai.ModelResponse, view: Message) -> None:
    """An edited call keeps its part, in which a provider may have put a signature."""
    calls = {call.id: call for call in view.tool_calls}
    for part in response.tool_calls:
        if (call := calls.get(part.tool_call_id)) and _block_of(part) != call:
            part.args = _arguments(call)


def _revised(items: Iterable[Any], blocks: Iterable[Block], convert: Any) -> list[Any]:
    pairs = [(_block_of(item), item) for item in items]
    revised = [item for block, item in pairs if block is None and item != ""]
    for block in blocks:
        place = next((n for n, pair in enumerate(pairs) if pair[0] == block), None)
        if (item := convert(block) if place is None else pairs.pop(place)[1]) is not None:
            revised.append(item)
    return revised
