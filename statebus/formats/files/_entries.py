"""Near misses of the providers' formats, rewritten as entries that `from_request` reads."""

import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

from statebus import Usage
from statebus.errors import FormatError, InvalidValueError
from statebus.formats._wire import ANTHROPIC, CHAT, RESPONSES, Json
from statebus.formats.files._frameworks import (
    CONTENT_KEYS,
    ROLE_KEYS,
    ROLES,
    is_item,
    is_response,
    listed_calls,
    unwrap,
)
from statebus.formats.files._parts import (
    Calls,
    answered_id,
    is_chat_call,
    result_block,
    result_content,
    rewrite_parts,
)
from statebus.formats.files._types import Node, Prompt, first_of, keyword

#: The format of `Message.to_dict`.
OURS = "statebus"
#: Not a format: it keeps a `Prompt` from being read as the first entry of the history.
PROMPT = "prompt"
_OF_OUR_OWN = frozenset(("role", "content", "id", "source", "timestamp"))
#: Fields that only Chat Completions has. Any that no provider has becomes the message's metadata.
_CHAT_FIELDS = frozenset(
    ("name", "refusal", "audio", "annotations", "function_call", "cache_control")
) | {"reasoning", "reasoning_content", "reasoning_details"}
_PLAIN_ROLES = ("user", "assistant", "system")
_OF_A_RESULT = frozenset(("role", "content", "tool_call_id", "name"))
_TIMES = ("timestamp", "created_at", "createdAt", "create_time", "created")
_CHAT_PARTS = ("image_url", "input_audio", "file", "refusal")
_RESPONSES_PARTS = ("input_text", "output_text", "input_image", "input_file")
_MILLISECONDS_FROM = 1e11
_UNREAD_TOOL_USE = re.compile(r"(?i)(tool|function)_?(call|invocation|result|output|use)s?$")
_ABSENT = object()


class Entry(NamedTuple):
    """``format`` is None if any format can read ``wire``. ``options`` are for `Message`."""

    wire: Json
    format: str | None
    node: Node
    options: Json


def entries_of(node: Node, calls: Calls) -> list[Entry]:
    value = node.value
    if type(value) is Prompt:
        return [_entry(dict(value), node, calls)._replace(format=PROMPT)]
    if type(value) is dict and _is_exact(value):
        return [Entry(value, CHAT if len(value) > 2 else None, node, {})]
    if type(value) is dict and value.keys() >= _OF_OUR_OWN and isinstance(value["source"], dict):
        return [Entry(value, OURS, node, {})]
    return [_entry(dict(one), node, calls) for one in unwrap(value)]


def _is_exact(value: Json) -> bool:
    """Whether this is one of the few forms that most messages have, which need no rewriting."""
    role, is_text = value.get("role"), type(value.get("content")) is str
    if len(value) == 2:
        return is_text and role in _PLAIN_ROLES
    if role == "tool":
        call_id = value.get("tool_call_id")
        return is_text and type(call_id) is str and call_id != "" and value.keys() <= _OF_A_RESULT
    calls = value.get("tool_calls")
    asks = role == "assistant" and len(value) == 3 and (is_text or value.get("content", 0) is None)
    return asks and type(calls) is list and all(map(is_chat_call, calls))


def _entry(rest: Json, node: Node, calls: Calls) -> Entry:
    """Take from ``rest`` what is understood. What is left over is kept as metadata."""
    options = _take_time(rest, node)
    if first_of(rest, ROLE_KEYS) is None:
        if not isinstance(rest.get("type"), str):
            raise FormatError(f"an object with the keys {list(rest)!r:.80} has no role")
        if "payload" in rest and not is_item(rest):
            raise FormatError(f"the {rest['type']!r:.40} record holds no message")
        return Entry(_item(rest), RESPONSES if is_item(rest) else None, node, options)
    if rest.get("type") == "message" and is_response(rest):
        role, content = _take_role(rest), rest["content"]
        content = rewrite_parts(content, calls, node.report) if type(content) is list else content
        return Entry(rest | {"role": role, "content": content}, ANTHROPIC, node, options)
    _lift_extras(rest)
    if rest.pop("skipped_choices", False):
        node.report("skipped every choice of the response but the first")
    wire, format = _wire(rest, node, calls)
    options |= _take_usage(rest)
    for key in filter(_UNREAD_TOOL_USE.search, rest):
        if rest[key] and isinstance(rest[key], dict | list):
            node.report(f"{key!r:.40} is kept as metadata, not read as tool calls or results")
    if metadata := {key: item for key, item in rest.items() if item not in (None, "", [], {})}:
        options["metadata"] = metadata
    return Entry(wire, format, node, options)


def _item(item: Json) -> Json:
    if item.get("type") == "function_call" and not isinstance(item.get("arguments"), str):
        return item | {"arguments": result_content(item.get("arguments") or {})}
    if item.get("type") == "function_call_output":
        output = item.get("output")
        output = output if isinstance(output, list) else result_content(output) or ""
        return item | {"call_id": answered_id(item), "output": output}
    return item


def _wire(rest: Json, node: Node, calls: Calls) -> tuple[Json, str | None]:
    role, content = _take_role(rest), _take(rest, CONTENT_KEYS, _ABSENT)
    if role in ("tool", "function"):
        return _result(role, content, rest, node, calls)
    asked = _take_calls(rest)
    if role == "function_call":
        role, content, asked = "assistant", None, listed_calls(content)
    if asked and role != "assistant":
        raise FormatError(f"a {role} message cannot make tool calls")
    if isinstance(content, dict):
        content = content["parts"] if isinstance(content.get("parts"), list) else [content]
    if isinstance(content, list):
        content = rewrite_parts(content, calls, node.report)
    wire: Json = {"role": role} if content is _ABSENT else {"role": role, "content": content}
    format = _format_of(content)
    if format == ANTHROPIC:
        blocks = [calls.block(call, node.report) for call in asked]
        return wire | {"content": _with_calls(content, blocks)}, format
    if asked and isinstance(content, list):
        # LangChain leaves the Responses item of each call in the content.
        wire["content"] = [part for part in content if part["type"] != "function_call"] or None
    if not asked and (format == RESPONSES or rest.get("type") == "message"):
        fields = {key: rest.pop(key) for key in ("type", "id", "status", "phase") if key in rest}
        return wire | fields, RESPONSES
    wire |= {key: rest.pop(key) for key in list(rest) if key in _CHAT_FIELDS}
    if asked:
        wire["tool_calls"] = [calls.chat(call) for call in asked]
    if content is _ABSENT and wire.keys() <= {"role", "name"}:
        raise FormatError("the message has no content")
    is_plain = len(wire) == 2 and isinstance(content, str | list) and role != "developer"
    return wire, format if is_plain else CHAT


def _with_calls(content: list[Json], blocks: list[Json]) -> list[Json]:
    """LangChain gives a call twice, and in a streamed reply the part's input is left empty."""
    inputs = {block["id"]: block["input"] for block in blocks}
    made = {part.get("id") for part in content if part["type"] == "tool_use"}
    filled = [
        {"type": "tool_use", "id": part["id"], "name": part["name"], "input": inputs[part["id"]]}
        if part["type"] == "tool_use" and not part.get("input") and inputs.get(part.get("id"))
        else part
        for part in content
        if not (blocks and part["type"] == "function_call")
    ]
    return filled + [block for block in blocks if block["id"] not in made]


def _result(role: str, content: Any, rest: Json, node: Node, calls: Calls) -> tuple[Json, str]:
    if content is _ABSENT:
        content = _take(rest, ("output", "result"), None)
    if isinstance(content, list) and content and all(map(_holds_result, content)):
        return {"role": "user", "content": rewrite_parts(content, calls, node.report)}, ANTHROPIC
    block = result_block(rest | {"id": None, "content": content})
    _take(rest, ("tool_call_id", "tool_call_ids"), None)
    if block.get("is_error") or _format_of(block["content"]) == ANTHROPIC:
        return {"role": "user", "content": [block]}, ANTHROPIC
    wire = {"role": role, "content": result_content(content)}
    if role == "tool":
        wire["tool_call_id"] = block["tool_use_id"]
    return wire | {key: rest.pop(key) for key in list(rest) if key in _CHAT_FIELDS}, CHAT


def _holds_result(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    marks = ("functionResponse", "function_response", "toolResult")
    return part.get("type") in ("tool_result", "tool-result") or any(map(part.get, marks))


def _format_of(content: object) -> str | None:
    """Name the format that these parts are from, if they show it."""
    if not isinstance(content, list):
        return None
    kinds = [part.get("type") for part in content]
    if any(kind in ("tool_use", "tool_result", "thinking") for kind in kinds):
        return ANTHROPIC
    if any(kind in _RESPONSES_PARTS for kind in kinds):
        return RESPONSES
    if any(kind in _CHAT_PARTS for kind in kinds):
        return CHAT
    return (
        ANTHROPIC
        if any(kind in ("image", "document", "redacted_thinking") for kind in kinds)
        else None
    )


def _take(rest: Json, keys: tuple[str, ...], default: object) -> Any:
    """Remove and return the first of these fields that holds something, or that is there."""
    present = [key for key in keys if key in rest]
    if not present:
        return default
    return rest.pop(next((key for key in present if rest[key]), present[0]))


def _take_role(rest: Json) -> str:
    given = _take(rest, ROLE_KEYS, None)
    role = ROLES.get(keyword(given.get("role") if isinstance(given, dict) else given))
    if role is None:
        raise FormatError(f"the role {given!r:.40} is not user, assistant, system or tool")
    return role


def _take_calls(rest: Json) -> list[Any]:
    found = [
        _take(rest, keys, None) for keys in (("tool_calls", "toolCalls"), ("invalid_tool_calls",))
    ]
    return [call for calls in found if calls for call in listed_calls(calls)]


def _lift_extras(rest: Json) -> None:
    """LangChain and LlamaIndex keep the provider's own fields one level down."""
    extras = rest.get("additional_kwargs")
    if isinstance(extras, dict):
        del rest["additional_kwargs"]
        has_calls = rest.get("tool_calls") or rest.get("invalid_tool_calls")
        shadowed = ("tool_calls", "function_call") if has_calls else ()
        rest |= {k: v for k, v in extras.items() if not rest.get(k) and k not in shadowed}


def _take_usage(rest: Json) -> Json:
    for key in ("usage", "usage_metadata", "models_usage"):
        if rest.get(key):
            try:
                usage = Usage.from_provider(rest[key])
            except InvalidValueError:
                continue
            del rest[key]
            return {"usage": usage}
    return {}


def _take_time(rest: Json, node: Node) -> Json:
    given = _take(rest, _TIMES, None)
    if given in (None, ""):
        return {}
    try:
        return {"timestamp": _moment(given)}
    except (ArithmeticError, OSError, TypeError, ValueError):
        node.report(f"the time {given!r:.40} is not ISO 8601 or Unix time; the import's is used")
        return {}


def _moment(given: Any) -> datetime:
    if isinstance(given, str) and not (len(given) > 8 and given.replace(".", "", 1).isdigit()):
        moment = datetime.fromisoformat(given.strip().upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    seconds = float(given)
    return datetime.fromtimestamp(seconds / 1000 if seconds > _MILLISECONDS_FROM else seconds, UTC)
