"""Content as frameworks save it, rewritten as the parts and blocks of the providers' formats."""

import re
from contextlib import suppress
from typing import Any

from statebus.errors import FormatError
from statebus.formats._wire import BAD_SHAPE, Json, as_object
from statebus.formats.files._content import (
    PROVIDER_FIELDS,
    each_fitted,
    read_parts,
    text_part,
    thinking_part,
)
from statebus.formats.files._media import MEDIA_KEYS, media_block
from statebus.formats.files._types import Calls, Node, first_of, keyword
from statebus.values import dump_json, load_json

#: Starts the id of a result that names no call. The tool's name follows, if the result gives it.
NO_ID = "?"
_CALL_IDS = ("tool_call_id", "tool_call_ids", "call_id", "toolCallId", "tool_use_id", "toolUseId")
_NAMES = ("name", "tool_name", "toolName")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_CONTENT = ("text", "image", "image_url", "document", "search_result", "file", "input_audio")
_WIRE_TYPE = re.compile("[a-z0-9_]+")
_FAILED = ("error", "failed", "denied", "interrupted", "retried", "skipped")
_RESULTS = ("content", "output", "result", "response")
_KINDS = ("type", "part_kind", "block_type")
_PROVIDER_KINDS = (*_CONTENT, "thinking", "tool_use", "tool_result", "input_text", "output_text")
#: The fields that are read from a part that is rebuilt.
_READ = frozenset(
    (*_KINDS, *_CALL_IDS, *_NAMES, *_ARGUMENTS, *_RESULTS, *MEDIA_KEYS, "text", "reasoning")
) | {"toolUse", "toolResult", "is_error", "isError"}


def chat_call(given: object, calls: Calls) -> Json:
    """Return a Chat Completions call."""
    call = as_object(given, "a tool call")
    if is_chat_call(given):
        return dict(call)
    inner = call.get("function")
    named = inner if isinstance(inner, dict) else call
    arguments = first_of(named, _ARGUMENTS)
    text = arguments if isinstance(arguments, str) else dump_json(arguments or {})
    function = {"name": first_of(named, _NAMES), "arguments": text}
    call_id = _one_id(first_of(call, (*_CALL_IDS, "id"))) or calls.new_id()
    return {"id": call_id, "type": "function", "function": function}


def call_block(given: object, calls: Calls, node: Node) -> Json:
    """Return an Anthropic call, whose input can only be an object."""
    call = chat_call(given, calls)
    name, text = call["function"]["name"], call["function"]["arguments"]
    if (parsed := json_object(text or "{}")) is None:
        node.report(
            f"the arguments of {name!r:.40} are not a JSON object; they are kept as 'input'"
        )
        parsed = {"input": text}
    return {"type": "tool_use", "id": call["id"], "name": name, "input": parsed}


def json_object(text: str) -> Json | None:
    with suppress(*BAD_SHAPE):
        if isinstance(parsed := load_json(text), dict):
            return parsed
    return None


def is_chat_call(call: Any) -> bool:
    if type(call) is not dict or type(call.get("id")) is not str or not call["id"]:
        return False
    inner = call.get("function")
    is_function = type(inner) is dict and type(inner.get("arguments")) is str
    return is_function or call.get("type") == "custom"


def answered_id(result: Any) -> str:
    return _one_id(first_of(result, _CALL_IDS)) or f"{NO_ID}{first_of(result, _NAMES) or ''}"


def _one_id(value: object) -> str:
    if isinstance(value, list):
        if len(value) > 1:
            raise FormatError(f"one result names {len(value)} calls")
        value = value[0] if value else None
    return str(value) if isinstance(value, str | int) else ""


def result_content(value: object) -> Any:
    """Return text or parts. What a tool returned as data becomes JSON text."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(map(_is_content_part, value)):
        return [
            media_block(part) or (part if "type" in part else text_part(part["text"]))
            for part in value
        ]
    return dump_json(value)


def _is_content_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    is_text = part.keys() == {"text"} or (part.get("block_type") == "text" and "text" in part)
    return is_text or part.get("type") in _CONTENT


def result_block(given: object) -> Json:
    result = as_object(given, "a tool result")
    named = {"call_id": result.get("id"), **result}
    output = first_of(result, _RESULTS)
    failed = first_of(result, ("status", "outcome")) in _FAILED
    failed = failed or first_of(result, ("is_error", "isError")) is True
    if (error := result.get("error")) and isinstance(error, str):
        output, failed = output or error, True
    if isinstance(output, dict) and output.keys() == {"type", "value"}:
        output, failed = output["value"], failed or str(output["type"]).startswith("error")
    block = {"type": "tool_result", "tool_use_id": answered_id(named)}
    return (
        block | {"content": result_content(output) or ""} | ({"is_error": True} if failed else {})
    )


def rewrite_parts(content: list[Any], calls: Calls, node: Node, rest: Json) -> list[Json]:
    """Return providers' parts. What else the parts held goes to ``rest``, the message's fields."""
    if all(map(_is_plain, content)):
        return content
    parts = read_parts(content, lambda part: [_part(part, calls, node)], _READ, node, rest)
    fitted: list[Json] = each_fitted(parts, rest)
    return fitted


def _is_plain(part: object) -> bool:
    """Whether this is one of the parts that most messages have, just as its provider takes it."""
    if type(part) is not dict or part.get("type") not in (
        "text",
        "tool_use",
        "tool_result",
        "thinking",
    ):
        return False
    return part.keys() <= PROVIDER_FIELDS[part["type"]] and type(part.get("content")) is not list


def _part(part: Json, calls: Calls, node: Node) -> Json:
    kind = first_of(part, _KINDS)
    if media := media_block(part):
        return media
    if kind is None:
        return _bedrock(part, calls, node)
    if kind in ("tool-call", "tool_call"):
        return call_block(part, calls, node)
    if kind in ("tool-result", "tool-return"):
        return result_block(part)
    if kind == "reasoning" and isinstance(text := first_of(part, ("text", "reasoning")), str):
        return reasoning_block(text, part)
    if "type" not in part:
        text = first_of(part, ("text", "content"))
        if kind in ("text", "user-prompt", "system-prompt"):
            return text_part(text)
        if kind == "thinking":
            return reasoning_block(text, part)
        raise FormatError(f"a {kind!r:.40} part cannot be read")
    if not isinstance(kind, str):
        raise FormatError(f"a part's type is {kind!r:.40}, not a string")
    if keyword(kind) in _PROVIDER_KINDS:
        part["type"] = keyword(kind)
    elif not _WIRE_TYPE.fullmatch(kind):
        raise FormatError(f"a {kind!r:.40} part is no provider's")
    return part


def reasoning_block(text: object, part: Json) -> Json:
    """Give Anthropic's thinking its signature back, from where Pydantic AI or the AI SDK has it."""
    match part:
        case {"provider_name": "anthropic", "id": "redacted_thinking", "signature": str(data)}:
            return {"type": "redacted_thinking", "data": data}
        case {"provider_name": "anthropic", "signature": str(signature)}:
            return thinking_part(text, signature)
    match first_of(part, ("providerOptions", "providerMetadata")):
        case {"anthropic": {"redactedData": str(data)}}:
            return {"type": "redacted_thinking", "data": data}
        case {"anthropic": {"signature": str(signature)}}:
            return thinking_part(text, signature)
    return thinking_part(text)


def _bedrock(part: Json, calls: Calls, node: Node) -> Json:
    """Read a Bedrock part, whose key says what it is."""
    if isinstance(text := part.get("text"), str):
        return text_part(text)
    if call := part.get("toolUse"):
        return call_block(call, calls, node)
    if result := part.get("toolResult"):
        return result_block(result)
    raise FormatError(f"a part with the keys {list(part)!r:.80} cannot be read")
