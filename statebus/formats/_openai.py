"""What OpenAI's two formats share."""

from collections.abc import Mapping
from typing import Any

from statebus import Message, OpaqueBlock, ToolResultBlock, ToolUseBlock
from statebus.errors import FormatError
from statebus.formats._mending import is_loose_name
from statebus.formats._wire import Json, Note, noted, other_fields, string
from statebus.values import dump_json

_ROLES: Json = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}


def read_role(entry: Mapping[str, Any]) -> Any:
    role = string(entry, "role")
    if role not in _ROLES:
        raise FormatError(f"the role {role!r:.60} is not one of this format's")
    return _ROLES[role]


def write_role(message: Message, note: Note) -> str:
    return "developer" if message.role == "system" and note.get("developer") else message.role


def opaque(data: Mapping[str, Any], name: str, kind: str = "", /, **note: object) -> OpaqueBlock:
    """Keep a part or an item of an unknown type whole."""
    kind = kind or string(data, "type")
    if kind in ("tool_use", "tool_result"):
        raise FormatError(f"{kind!r} is an Anthropic block: use statebus.formats.anthropic")
    if kind in ("text", "thinking", "image"):
        kind = f"{name}.{kind}"
    return OpaqueBlock(kind, extra=noted(name, fields=other_fields(data, ()), **note))


def read_call(format: str, name: str, call_id: str, text: str, **note: object) -> ToolUseBlock:
    """Read a call. What only a lenient server takes is noted, so that it can go back there."""
    note |= {"empty": not text.strip(), "keep_name": is_loose_name(name)}
    extra = noted(format, **note)
    if note["custom"]:
        return ToolUseBlock(name, {"input": text}, id=call_id, extra=extra)
    call = ToolUseBlock(name, id=call_id, extra=extra).with_arguments(text)
    if call.input_error:
        return call.replace(extra=noted(format, **note, keep_arguments=True))
    return call


def free_text(call: ToolUseBlock) -> str:
    text = call.input.get("input")
    return text if isinstance(text, str) else dump_json(call.input)


def arguments_of(call: ToolUseBlock, *, empty: bool = False) -> str:
    """Return the text that the input was read from, unless the input has been edited since.

    Some servers refuse a blank string, so that comes back only if ``empty`` says it was read so.
    """
    written = dump_json(call.input)
    text = call.arguments
    if text is None or text == written or not (empty or text.strip()):
        return written
    return text if dump_json(call.with_arguments(text).input) == written else written


def result_text(result: ToolResultBlock) -> str:
    """Return a result's text. There is no error flag here, so a failure is never blank."""
    return result.text or ("Error" if result.is_error else "")
