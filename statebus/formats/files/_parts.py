"""Content as frameworks save it, rewritten as the parts and blocks of the providers' formats."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from statebus.errors import FormatError
from statebus.formats._wire import BAD_SHAPE, Json, as_object
from statebus.formats.files._media import media_block
from statebus.formats.files._types import first_of, keyword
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

Warn = Callable[[str], None]


class Calls:
    """Rewrites the calls of one conversation, giving an id to each that has none."""

    def __init__(self) -> None:
        self._minted = 0

    def chat(self, given: object) -> Json:
        """Return a Chat Completions call."""
        call = as_object(given, "a tool call")
        if is_chat_call(given):
            return dict(call)
        inner = call.get("function")
        named = inner if isinstance(inner, dict) else call
        arguments = first_of(named, _ARGUMENTS)
        text = arguments if isinstance(arguments, str) else dump_json(arguments or {})
        function = {"name": first_of(named, _NAMES), "arguments": text}
        return {"id": self._id(call), "type": "function", "function": function}

    def block(self, given: object, warn: Warn) -> Json:
        """Return an Anthropic call, whose input can only be an object."""
        call = self.chat(given)
        name, text = call["function"]["name"], call["function"]["arguments"]
        block = {"type": "tool_use", "id": call["id"], "name": name}
        with suppress(*BAD_SHAPE):
            if isinstance(parsed := load_json(text or "{}"), dict):
                return block | {"input": parsed}
        warn(f"the arguments of {name!r:.40} are not a JSON object; they are kept under 'input'")
        return block | {"input": {"input": text}}

    def _id(self, call: Any) -> str:
        if found := _one_id(first_of(call, (*_CALL_IDS, "id"))):
            return found
        self._minted += 1
        return f"call_imported_{self._minted}"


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
            media_block(part) or (part if "type" in part else _text(part["text"])) for part in value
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


def rewrite_parts(content: list[Any], calls: Calls, warn: Warn) -> list[Json]:
    """A part that cannot be read is skipped alone, unless the message has no other."""
    parts, errors = [], []
    for part in content:
        try:
            if (new := _part(part, calls, warn)) is not None:
                parts.append(new)
        except FormatError as error:
            errors.append(error)
    if errors and not parts:
        raise errors[0]
    if errors:
        warn(f"skipped {len(errors):,} of the message's parts: {errors[0]}")
    return parts


def _part(part: Any, calls: Calls, warn: Warn) -> Json | None:
    if isinstance(part, str):
        return _text(part)
    part = dict(as_object(part, "a content part"))
    if media := media_block(part):
        return media
    kind = first_of(part, ("type", "part_kind", "block_type"))
    if kind is None:
        return _untyped(part, calls, warn)
    if kind in ("tool-call", "tool_call"):
        return calls.block(part, warn)
    if kind in ("tool-result", "tool-return"):
        return result_block(part)
    if kind == "step-start":
        return None
    if kind == "reasoning" and isinstance(text := first_of(part, ("text", "reasoning")), str):
        return {"type": "thinking", "thinking": text}
    if "type" not in part:
        text = first_of(part, ("text", "content"))
        if kind in ("text", "user-prompt", "system-prompt"):
            return _text(text)
        if kind == "thinking":
            return {"type": "thinking", "thinking": text}
        raise FormatError(f"a {kind!r:.40} part cannot be read")
    if not isinstance(kind, str):
        raise FormatError(f"a part's type is {kind!r:.40}, not a string")
    if keyword(kind) in (
        *_CONTENT,
        "thinking",
        "tool_use",
        "tool_result",
        "input_text",
        "output_text",
    ):
        part["type"] = keyword(kind)
    elif not _WIRE_TYPE.fullmatch(kind):
        warn(f"a {kind!r:.40} part is no provider's; it is kept, but not as text or a tool call")
    return part  # type: ignore[no-any-return]


def _untyped(part: Json, calls: Calls, warn: Warn) -> Json:
    """Read a Gemini or a Bedrock part, whose key says what it is."""
    if isinstance(text := part.get("text"), str):
        return {"type": "thinking", "thinking": text} if part.get("thought") else _text(text)
    if call := first_of(part, ("functionCall", "function_call", "toolUse")):
        return calls.block(call, warn)
    if result := first_of(part, ("functionResponse", "function_response", "toolResult")):
        return result_block(result)
    raise FormatError(f"a part with the keys {list(part)!r:.80} cannot be read")


def _text(text: object) -> Json:
    return {"type": "text", "text": text}
