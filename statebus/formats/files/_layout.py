"""Finding the lists of messages inside a JSON value."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from statebus.formats._wire import ANTHROPIC, RESPONSES, Json
from statebus.formats.files._frameworks import is_message, is_response, is_stream_event
from statebus.formats.files._types import Node, Prompt, as_name, first_of

SESSION_KEYS = ("session_id", "sessionId", "conversation_id", "conversationId", "thread_id")
_LISTS = (
    *("messages", "input", "history", "conversation", "conversations", "chat_history"),
    *("chat_messages", "contents", "items", "turns", "traj", "trajectory", "dialog", "dialogue"),
    *("chat", "thread", "transcript", "prompt", "data"),
)
_WRAPPERS = (
    *_LISTS,
    *("request", "body", "params", "sessions", "chats", "threads", "llm_context", "kwargs"),
)
_PROMPTS = ("system", "instructions", "system_prompt", "systemInstruction", "system_instruction")
_ANSWERS = ("response", "output", "completion")
_DESCRIBING = ("title", "name", "model", "user", "user_id")
_MAX_DEPTH = 8
_MAX_METADATA = 32


class Found(NamedTuple):
    """The entries of one conversation. ``hint`` is the format that its request's fields show."""

    id: str
    node: Node
    entries: list[Node]
    hint: str | None = None
    metadata: Json | None = None


def history_key(value: Any) -> str | None:
    """Return the usual key under which an object holds its messages."""
    if isinstance(value, dict):
        for key in _LISTS:
            if key in value and _holds_messages(value[key]):
                return key
        if isinstance(value.get("input"), str) and value.keys() & {"model", "instructions"}:
            return "input"
    return None


def find(node: Node, name: str, depth: int = 0) -> list[Found]:
    """Return the conversations in a value. One with no id of its own has ``name`` and its place."""
    value = node.value
    if depth > _MAX_DEPTH or not isinstance(value, dict | list) or is_stream_event(value):
        return []
    if isinstance(value, list):
        if _holds_messages(value) and not any(map(history_key, value)):
            return [Found(name, node, node.children())]
        return _in_list(node, name, depth)
    name = _own_id(value, name)
    if key := history_key(value):
        return [_request(node, key, name)]
    if isinstance(value.get("mapping"), dict) and isinstance(value.get("current_node"), str):
        return [Found(name, node, _shown_branch(node), None, _metadata(value))]
    found: list[Found] = []
    for key in value:
        if key not in _ANSWERS:
            inner = name if key in _WRAPPERS else as_name(f"{name}-{key}")
            found += find(node.child(key), inner, depth + 1)
    if len(found) == 1:
        found[0].entries.extend(_answers(node))
    elif not found:
        return [
            one
            for key in _ANSWERS
            if key in value
            for one in find(node.child(key), name, depth + 1)
        ]
    return found


def why_not(value: Any) -> str:
    if is_stream_event(value[0] if isinstance(value, list) and value else value):
        return "a piece of a stream, which the format's record() reads"
    if isinstance(value, dict):
        return f"no messages in an object with the keys {list(value)[:8]!r:.120}"
    return f"no messages in this {'list' if isinstance(value, list) else 'value'}"


def _in_list(node: Node, name: str, depth: int) -> list[Found]:
    found: list[Found] = []
    empty = []
    for index, item in enumerate(node.value):
        if (
            isinstance(item, dict | list)
            and item
            and (inner := find(node.child(index), f"{name:.200}-{index + 1}", depth + 1))
        ):
            found += inner
        else:
            empty.append(index)
    for index in empty if found else ():
        node.child(index).report(f"skipped: {why_not(node.value[index])}")
    return found


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def _own_id(value: Json, name: str) -> str:
    given = first_of(value, (*SESSION_KEYS, "id", "uuid", "custom_id"))
    # A number is unique in its own file at most.
    own = as_name(given)
    return name if not own or (own.isdigit() and len(own) < 10) else own


def _request(node: Node, key: str, name: str) -> Found:
    value, history = node.value, node.child(key)
    is_text = isinstance(history.value, str)
    entries = [_said("user", history)] if is_text else history.children()
    prompts = [
        node.child(key).holding(Prompt(role="system", content=value[key]))
        for key in _PROMPTS
        if value.get(key)
    ]
    for other in value:
        if other not in (key, "choices", *_ANSWERS) and _holds_messages(value[other]):
            node.child(other).report(f"skipped: a second list of messages, beside {key!r}")
    is_responses = key == "input" or "instructions" in value
    hint = RESPONSES if is_responses else ANTHROPIC if "system" in value else None
    answers = _answers(node)
    question = value.get("input")
    if question and isinstance(question, str) and not _is_last_asked(question, entries):
        if answers:
            entries.append(_said("user", node.child("input")))
        else:
            node.child("input").report(f"skipped: text beside the messages in {key!r}")
    return Found(name, node, prompts + entries + answers, hint, _metadata(value))


def _is_last_asked(question: str, entries: list[Node]) -> bool:
    """Whether the history already ends with this question, or with it and its answer."""
    last = [entry.value for entry in entries[-2:] if isinstance(entry.value, dict)]
    return any(question in message.values() for message in last)


def _shown_branch(node: Node) -> list[Node]:
    """A ChatGPT export is a tree of messages, which names the leaf that was on the screen."""
    others = {child.path[-1]: child for child in node.child("mapping").children()}
    branch, key = [], node.value["current_node"]
    while isinstance(key, str) and key in others and isinstance(others[key].value, dict):
        branch.append(others.pop(key))
        key = branch[-1].value.get("parent")
    for other in others.values():
        other.report("skipped: an abandoned branch")
    return [step.child("message") for step in reversed(branch) if step.value.get("message")]


def _answers(node: Node) -> list[Node]:
    """Return the model's answer, where it was saved beside the request."""
    if "choices" in node.value and is_response(node.value):
        return [node]
    for key in _ANSWERS:
        if node.value.get(key):
            return list(_answer(node.child(key)))
    return []


def _answer(node: Node) -> Iterator[Node]:
    value = node.value
    if isinstance(value, str):
        yield _said("assistant", node)
    elif isinstance(value, list):
        yield from node.children()
    else:
        is_wrapped = isinstance(value, dict) and is_response(value.get("body"))
        yield node.child("body") if is_wrapped else node


def _said(role: str, node: Node) -> Node:
    return node.holding({"role": role, "content": node.value})


def _metadata(value: Json) -> Json:
    own = value.get("metadata")
    given = {key: value.get(key) for key in _DESCRIBING} | (own if isinstance(own, dict) else {})
    kept = [(key, item) for key, item in given.items() if _is_label(key, item)]
    return dict(kept[:_MAX_METADATA])


def _is_label(key: str, item: object) -> bool:
    is_short = isinstance(item, str) and 0 < len(item) <= 1000
    is_number = isinstance(item, int | float) and abs(item) < 2**63
    return key == as_name(key) != "" and (is_short or is_number)
