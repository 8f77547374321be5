"""The UI messages of Vercel's AI SDK, in which one part holds both a call and its result.

A reply holds every step of its run, and a ``step-start`` part opens each. Version 4 has its calls
under ``toolInvocation``; later versions name the tool in the part's type.
"""

from collections.abc import Callable
from typing import Any

from statebus.errors import FormatError
from statebus.formats._wire import Json, as_list, as_object
from statebus.formats.files._content import read_parts, said, text_part
from statebus.formats.files._frameworks import take_role
from statebus.formats.files._media import media_block, uploaded_block
from statebus.formats.files._parts import call_block, reasoning_block, result_block
from statebus.formats.files._types import Calls, Entry, Node, first_of, keyword
from statebus.values import dump_json

_READ = (
    *("type", "text", "reasoning", "state", "toolInvocation", "toolCallId", "toolName", "input"),
    *("output", "errorText", "url", "data", "mediaType", "mimeType", "contentType"),
)
_OWN_TYPES = ("step-start", "dynamic-tool", "tool-invocation", "source-", "data-")


def is_message(value: Json) -> bool:
    """A message of nothing but text needs no reader of its own."""
    if "role" not in value or "tool_calls" in value:
        return False
    if value.get("experimental_attachments") or _has_any(value.get("toolInvocations"), _is_call):
        return True
    if "parts" in value:
        return _has_any(value["parts"], lambda part: _is_own(part) or _is_rich(part))
    return _has_any(value.get("content"), _is_own)


def _has_any(parts: object, test: Callable[[Json], bool]) -> bool:
    return type(parts) is list and any(type(part) is dict and test(part) for part in parts)


def _is_own(part: Json) -> bool:
    return _is_call(part) or (type(kind := part.get("type")) is str and kind.startswith(_OWN_TYPES))


def _is_call(part: Json) -> bool:
    return "toolCallId" in part and "state" in part


def _is_rich(part: Json) -> bool:
    return part.get("type") == "reasoning" or (part.get("type") == "file" and "url" in part)


def read_message(node: Node, calls: Calls) -> list[Entry]:
    rest = dict(node.value)
    role, reply = take_role(rest), _Reply(node, calls)
    blocks = read_parts(_take_parts(rest), reply.read, _READ, node, rest) + reply.end_step()
    if not blocks:
        node.skip_bookkeeping("a message with no text")
    return said(node, role, blocks, rest)


def _take_parts(rest: Json) -> list[Any]:
    """In version 4, ``content`` and ``toolInvocations`` repeat the parts, or stand for them."""
    content, invocations = rest.pop("content", None), rest.pop("toolInvocations", None)
    files = as_list(rest.pop("experimental_attachments", None) or [], "the attachments")
    parts = rest.pop("parts", None)
    if not parts:
        parts = [{"type": "tool-invocation", "toolInvocation": one} for one in invocations or ()]
        parts += content if isinstance(content, list) else [content or ""]
    return [{**file, "type": "file"} for file in files] + as_list(parts, "'parts'")


class _Reply:
    """Holds each result back until its step ends, so that the calls of one step stay together."""

    def __init__(self, node: Node, calls: Calls) -> None:
        self._node = node
        self._calls = calls
        self._results: list[Json] = []

    def end_step(self) -> list[Json]:
        results, self._results = self._results, []
        return results

    def read(self, part: Json) -> list[Json]:
        kind = keyword(part.get("type"))
        if kind == "tool-invocation":
            return self._call(as_object(part.get("toolInvocation", part), "'toolInvocation'"))
        if kind == "tool-result" and "state" not in part:  # As in the SDK's model messages.
            self._results.append(result_block(part))
            return []
        if kind == "dynamic-tool" or kind.startswith("tool-"):
            return self._call({"toolName": part["type"].partition("-")[2], **part})
        if kind.startswith(("data-", "source")):
            raise FormatError(f"a {kind!r:.40} part is for the page, and no model is sent it")
        blocks = _content(kind, part)
        return self.end_step() + blocks

    def _call(self, part: Any) -> list[Json]:
        if part.get("state") in ("input-streaming", "partial-call"):
            raise FormatError("a call whose arguments were cut off")
        given = {"input": first_of(part, ("input", "args", "rawInput"))}
        named = {key: part.get(key) for key in ("toolCallId", "toolName")}
        call = call_block(named | given, self._calls, self._node)
        if outcome := _outcome(part):
            self._results.append(result_block({"call_id": call["id"], **outcome}))
        return [call]


def _content(kind: str, part: Json) -> list[Json]:
    if kind == "step-start":
        return []
    if kind == "text":
        return [text_part(part["text"])] if part.get("text") else []
    if kind == "reasoning":
        return [reasoning_block(first_of(part, ("text", "reasoning")) or "", part)]
    if kind == "file":
        media_type = first_of(part, ("mediaType", "mimeType", "contentType"))
        url = part.get("url") or f"data:{media_type};base64,{part.get('data', '')}"
        return [uploaded_block(media_type, url, first_of(part, ("filename", "name")))]
    if media := media_block(part):
        return [media]
    raise FormatError(f"a {kind!r:.40} part cannot be read")


def _outcome(part: Json) -> Json | None:
    match part:
        case {"state": "output-error"}:
            return {"content": part.get("errorText"), "is_error": True}
        case {"approval": {"approved": False, "reason": str(reason)}} if reason:
            return {"content": reason, "is_error": True}
        case {"state": "output-denied"} | {"approval": {"approved": False}}:
            return {"content": "The user denied this call.", "is_error": True}
        case {"state": "output-available" | "result"} | {"result": _}:
            output = first_of(part, ("output", "result"))
            return {"content": output if isinstance(output, str | None) else dump_json(output)}
    return None
