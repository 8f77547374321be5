"""Telling a message from other JSON, and taking it out of a framework's wrapping.

What comes out has a ``role``, or is a Responses item. `_entries` does the rest.
"""

from typing import Any

from statebus.errors import FormatError
from statebus.formats._wire import Json, as_list, as_object
from statebus.formats.files._parts import result_block
from statebus.formats.files._types import first_of, keyword, take
from statebus.values import load_json

ROLES = {
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "chatgpt", "model", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("claude", "gemini"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response", "tool_response"), "tool"),
    **{role: role for role in ("system", "developer", "function", "function_call")},
}
ROLE_KEYS = ("role", "from", "speaker", "sender", "author")
CONTENT_KEYS = ("content", "value", "parts", "blocks", "text", "message")
_SAYING = frozenset((*CONTENT_KEYS, "tool_calls", "toolCalls", "function_call", "refusal"))
_ITEMS = ("_call", "_call_output", "reasoning", "item_reference", "compaction")
_OF_A_RESPONSE = (
    *("created", "model", "usage"),
    *("createTime", "modelVersion", "usageMetadata", "usage_metadata", "responseId", "response_id"),
)
_WRAPPERS = ("message", "payload", "data", "kwargs")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return _is_pair(value)
    if _has_role(value) or is_response(value) or _is_autogen(value) or _is_pydantic_ai(value):
        return True
    if _is_bare_content(value):
        return True
    return is_item(value) or _is_typed(value) or _wrapped(value) is not None


def is_item(value: Json) -> bool:
    kind = value.get("type")
    return isinstance(kind, str) and kind.endswith(_ITEMS) and "role" not in value


def is_response(value: Any) -> bool:
    """Whether this is the whole body of a provider's answer."""
    if not isinstance(value, dict):
        return False
    if isinstance(choices := value.get("choices"), list):
        return any(isinstance(choice, dict) and "message" in choice for choice in choices[:1])
    if isinstance(candidates := value.get("candidates"), list):
        return any(
            isinstance(one, dict) and _has_parts(one.get("content")) for one in candidates[:1]
        )
    if value.get("object") == "response":
        return isinstance(value.get("output"), list)
    return value.get("type") == "message" and "model" in value and "content" in value


def is_stream_event(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = keyword(first_of(value, ("type", "object")))
    starts = ("message_start", "content_block_", "response.", "chat.completion.chunk")
    return kind.startswith(starts)


def unwrap(value: Any) -> list[Json]:
    """Return the messages or items that a value stands for."""
    if _is_pair(value):
        return [{"role": value[0], "content": value[1]}]
    if not isinstance(value, dict):
        raise FormatError(f"{value!r:.40} is not a message")
    if isinstance(value.get("tool_responses"), list) and value["tool_responses"]:
        return [
            {"role": "tool", **as_object(r, "a tool response")} for r in value["tool_responses"]
        ]
    if _has_role(value):
        return [value]
    if _is_bare_content(value):
        return [value | {"role": "user"}]
    if is_response(value):
        return _response(value)
    if _is_autogen(value):
        return [_autogen(value)]
    if _is_pydantic_ai(value):
        return _pydantic_ai(value)
    if _is_typed(value):
        return [{"role": _class_role(value["type"]), **_without(value, "type")}]
    if (inner := _wrapped(value)) is not None:
        return unwrap(inner)
    return [value]


def take_role(rest: Json) -> str:
    given = take(rest, ROLE_KEYS)
    role = ROLES.get(keyword(given.get("role") if isinstance(given, dict) else given))
    if role is None:
        raise FormatError(f"the role {given!r:.40} is not user, assistant, system or tool")
    return role


def _has_role(value: Json) -> bool:
    return first_of(value, ROLE_KEYS) is not None and not _SAYING.isdisjoint(value)


def _is_bare_content(value: Json) -> bool:
    """Gemini takes a content with no role as the user's."""
    return _has_parts(value) and value.keys() <= {"parts", "role"}


def _has_parts(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("parts"), list)


def _is_pair(value: Any) -> bool:
    is_two = isinstance(value, list) and len(value) == 2
    return is_two and keyword(value[0]) in ROLES and isinstance(value[1], str)


def _is_typed(value: Json) -> bool:
    """LangChain, among others, gives the role as the type."""
    said = first_of(value, CONTENT_KEYS)
    return _class_role(value.get("type")) in ROLES and isinstance(said, str | list)


def _class_role(kind: object) -> str:
    return keyword(kind).removesuffix("chunk").removesuffix("message")


def _wrapped(value: Json) -> Json | None:
    """Return the message in an envelope, such as LangChain's, with the envelope's time."""
    inner = first_of(value, _WRAPPERS)
    if not isinstance(inner, dict) or is_stream_event(value):
        return None
    kind = value.get("type")
    if kind == "constructor" and isinstance(value.get("id"), list) and value["id"]:
        kind = value["id"][-1]
    role = _class_role(kind)
    if role in ROLES and "role" not in inner and not _SAYING.isdisjoint(inner):
        inner = {"role": role, **_without(inner, "type")}
    if not (_has_role(inner) or is_item(inner) or _is_typed(inner) or is_response(inner)):
        return None
    return {"timestamp": value["timestamp"], **inner} if "timestamp" in value else inner


def _response(body: Json) -> list[Json]:
    if body.get("object") == "response":
        return [dict(as_object(item, "an output item")) for item in body["output"]]
    key, inner = ("candidates", "content") if "candidates" in body else ("choices", "message")
    if key not in body:
        return [{"role": "assistant", **body}]
    message = as_object(body[key][0][inner], f"the response's {inner!r}")
    kept: Json = {name: body[name] for name in _OF_A_RESPONSE if name in body}
    return [{"role": "assistant", **message, **kept, "skipped_choices": len(body[key]) > 1 or None}]


def _is_autogen(value: Json) -> bool:
    kind = value.get("type")
    return isinstance(kind, str) and kind.endswith(("Message", "Event")) and "content" in value


def _autogen(value: Json) -> Json:
    kind, content, rest = value["type"], value["content"], _without(value, "type", "content")
    if kind in ("ToolCallExecutionEvent", "FunctionExecutionResultMessage"):
        results = [result_block(result) for result in as_list(content, "'content'")]
        return rest | {"role": "user", "content": results}
    if kind in ("ToolCallRequestEvent", "AssistantMessage") and isinstance(content, list):
        return rest | {"role": "assistant", "content": value.get("thought"), "tool_calls": content}
    if kind == "ThoughtEvent":
        return rest | {"role": "assistant", "content": content}
    if kind.endswith("Event"):
        raise FormatError(f"a {kind:.40} is not a message")
    role = ROLES.get(_class_role(kind))
    if role is None and "source" not in value:
        raise FormatError(f"a {kind:.40} with no 'source' has no role")
    is_user = keyword(value.get("source")).startswith(("user", "human"))
    return rest | {"role": role or ("user" if is_user else "assistant"), "content": content}


def _is_pydantic_ai(value: Json) -> bool:
    return value.get("kind") in ("request", "response") and isinstance(value.get("parts"), list)


def _pydantic_ai(value: Json) -> list[Json]:
    if value["kind"] == "response":
        return [{"role": "assistant", **_without(value, "kind")}]
    parts = [_request_part(as_object(part, "a part")) for part in value["parts"]]
    if parts:
        parts[-1]["instructions"] = value.get("instructions")
    return parts


def _request_part(part: Any) -> Json:
    kind, time = part.get("part_kind"), {"timestamp": part.get("timestamp")}
    part = _without(part, "timestamp")
    if kind == "retry-prompt" and part.get("tool_name"):
        return time | {
            "role": "user",
            "content": [part | {"part_kind": "tool-return", "is_error": True}],
        }
    if kind == "tool-return":
        return time | {"role": "user", "content": [part]}
    role = "system" if kind == "system-prompt" else "user"
    return time | _without(part, "part_kind") | {"role": role, "content": part["content"]}


def listed_calls(content: object) -> list[Any]:
    """Read a call or a list of calls, which ShareGPT and database dumps give as JSON text."""
    calls = load_json(content) if isinstance(content, str) else content
    return calls if isinstance(calls, list) else [calls]


def _without(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key not in keys}
