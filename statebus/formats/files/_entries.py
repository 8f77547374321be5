"""Near misses of the providers' formats, rewritten as entries that `from_request` reads."""

import re
from typing import Any

from statebus import Source
from statebus.errors import FormatError
from statebus.formats._wire import ANTHROPIC, CHAT, RESPONSES, Json
from statebus.formats.files._content import (
    PART_FIELDS,
    each_fitted,
    filled,
    provider_fields,
    split_results,
    take_time,
    take_usage,
)
from statebus.formats.files._frameworks import (
    CONTENT_KEYS,
    ROLE_KEYS,
    is_item,
    is_response,
    listed_calls,
    take_role,
    unwrap,
)
from statebus.formats.files._parts import (
    answered_id,
    call_block,
    chat_call,
    is_chat_call,
    result_block,
    result_content,
    rewrite_parts,
)
from statebus.formats.files._readers import MESSAGE_READERS
from statebus.formats.files._types import (
    Calls,
    Entry,
    Inserted,
    Node,
    Prompt,
    first_of,
    keyword,
    take,
)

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
_CHAT_PARTS = ("image_url", "input_audio", "file", "refusal")
_RESPONSES_PARTS = ("input_text", "output_text", "input_image", "input_file")
_UNREAD_TOOL_USE = re.compile(r"(?i)(tool|function)_?(call|invocation|result|output|use)s?$")
_ABSENT = object()


def entries_of(node: Node, calls: Calls) -> list[Entry]:
    value = node.value
    if type(value) is dict and _is_exact(value):
        return [Entry(value, CHAT if len(value) > 2 else None, node, {})]
    if type(value) is dict and value.keys() >= _OF_OUR_OWN and isinstance(value["source"], dict):
        return [Entry(value, OURS, node, {})]
    entries: list[Entry] = []
    for one in unwrap(value):
        entries += _entries(dict(one), node, calls)
    if type(value) is Prompt:
        return [entry._replace(format=PROMPT) for entry in entries]
    if type(value) is Inserted:
        source = {"source": Source(value.kind)}
        return [entry._replace(options=entry.options | source) for entry in entries]
    return entries


def _entries(message: Json, node: Node, calls: Calls) -> list[Entry]:
    if message.pop("skipped_choices", None):
        node.report("skipped every choice of the response but the first")
    # Anthropic and Responses mark their own messages, and no app's are marked so.
    for reader in () if message.get("type") == "message" else MESSAGE_READERS:
        if reader.recognises(message):
            entries = reader.read(node.holding(message), calls)
            return [
                e._replace(format=reader.format) if e.format == ANTHROPIC else e for e in entries
            ]
    entry = _entry(message, node, calls)
    return [] if _holds_nothing(entry) else split_results(entry)


def _holds_nothing(entry: Entry) -> bool:
    """Whether every part was skipped, and none was an app's own that is worth keeping."""
    if entry.wire.get("content") != [] or "tool_calls" in entry.wire:
        return False
    aside = entry.options.get("metadata", {}).get(PART_FIELDS)
    return type(aside) is list and not any(map(_is_typed_part, aside))


def _is_typed_part(fields: object) -> bool:
    match fields:
        case {"part": {"type": str()}}:
            return True
    return False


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
    options = take_time(rest, node)
    format: str | None
    if first_of(rest, ROLE_KEYS) is None:
        if not isinstance(rest.get("type"), str):
            raise FormatError(f"an object with the keys {list(rest)!r:.80} has no role")
        if "payload" in rest and not is_item(rest):
            raise FormatError(f"the {rest['type']!r:.40} record holds no message")
        options |= take_usage(rest)
        item, rest = _item(rest), {}
        wire, format = provider_fields(item, rest), RESPONSES if is_item(item) else None
    elif rest.get("type") == "message" and is_response(rest):
        wire, rest, format = rest, {}, ANTHROPIC
        wire["role"] = take_role(wire)
        if type(wire["content"]) is list:
            wire["content"] = rewrite_parts(wire["content"], calls, node, rest)
    else:
        _lift_extras(rest)
        wire, format = _wire(rest, node, calls)
        options |= take_usage(rest)
    for key in filter(_UNREAD_TOOL_USE.search, rest):
        if rest[key] and isinstance(rest[key], dict | list):
            node.report(f"{key!r:.40} is kept as metadata, not read as tool calls or results")
    if metadata := filled(rest):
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
    role, content = take_role(rest), take(rest, CONTENT_KEYS, _ABSENT)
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
        content = rewrite_parts(content, calls, node, rest)
    wire: Json = {"role": role} if content is _ABSENT else {"role": role, "content": content}
    format = _format_of(content)
    if format == ANTHROPIC:
        blocks = [call_block(call, calls, node) for call in asked]
        return wire | {"content": _with_calls(content, blocks)}, format
    if asked and isinstance(content, list):
        # LangChain leaves the Responses item of each call in the content.
        wire["content"] = [part for part in content if part["type"] != "function_call"] or None
    is_typed = keyword(rest.get("type")) == "message"
    if not asked and (format == RESPONSES or is_typed):
        fields: Json = {key: rest.pop(key) for key in ("id", "status", "phase") if key in rest}
        if is_typed:
            fields["type"] = keyword(rest.pop("type"))
        return wire | fields, RESPONSES
    wire |= {key: rest.pop(key) for key in list(rest) if key in _CHAT_FIELDS}
    if asked:
        wire["tool_calls"] = [chat_call(call, calls) for call in asked]
    if content is _ABSENT and wire.keys() <= {"role", "name"}:
        raise FormatError("the message has no content")
    is_plain = len(wire) == 2 and isinstance(content, str | list) and role != "developer"
    return wire, format if is_plain else CHAT


def _with_calls(content: list[Json], blocks: list[Json]) -> list[Json]:
    """LangChain gives a call twice, and in a streamed reply the part's input is left empty."""
    inputs = {block["id"]: block["input"] for block in blocks}
    made = {part.get("id") for part in content if part["type"] == "tool_use"}
    parts = [
        {"type": "tool_use", "id": part["id"], "name": part["name"], "input": inputs[part["id"]]}
        if part["type"] == "tool_use" and not part.get("input") and inputs.get(part.get("id"))
        else part
        for part in content
        if not (blocks and part["type"] == "function_call")
    ]
    return parts + [block for block in blocks if block["id"] not in made]


def _result(role: str, content: Any, rest: Json, node: Node, calls: Calls) -> tuple[Json, str]:
    if content is _ABSENT:
        content = take(rest, ("output", "result"))
    if isinstance(content, list) and content and all(map(_holds_result, content)):
        return {"role": "user", "content": rewrite_parts(content, calls, node, rest)}, ANTHROPIC
    block = result_block(rest | {"id": None, "content": content})
    take(rest, ("tool_call_id", "tool_call_ids"))
    if block.get("is_error") or _format_of(block["content"]) == ANTHROPIC:
        return {"role": "user", "content": [provider_fields(block, rest)]}, ANTHROPIC
    wire = {"role": role, "content": each_fitted(result_content(content), rest)}
    if role == "tool":
        wire["tool_call_id"] = block["tool_use_id"]
    return wire | {key: rest.pop(key) for key in list(rest) if key in _CHAT_FIELDS}, CHAT


def _holds_result(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in ("tool_result", "tool-result") or bool(part.get("toolResult"))


def _format_of(content: object) -> str | None:
    """Name the format that these parts are from, if they show it."""
    if not isinstance(content, list):
        return None
    kinds = [part.get("type") for part in content]
    if any(kind in ("tool_use", "tool_result", "thinking") for kind in kinds):
        return ANTHROPIC
    if any("citations" in part for part in content):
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


def _take_calls(rest: Json) -> list[Any]:
    found = [take(rest, keys) for keys in (("tool_calls", "toolCalls"), ("invalid_tool_calls",))]
    return [call for calls in found if calls for call in listed_calls(calls)]


def _lift_extras(rest: Json) -> None:
    """LangChain and LlamaIndex keep the provider's own fields one level down."""
    extras = rest.get("additional_kwargs")
    if isinstance(extras, dict):
        del rest["additional_kwargs"]
        has_calls = rest.get("tool_calls") or rest.get("invalid_tool_calls")
        shadowed = ("tool_calls", "function_call") if has_calls else ()
        rest |= {k: v for k, v in extras.items() if not rest.get(k) and k not in shadowed}
