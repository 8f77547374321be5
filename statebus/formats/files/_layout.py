"""Finding the lists of messages inside a JSON value."""

from collections.abc import Iterator
from typing import Any

from statebus.formats._wire import ANTHROPIC, RESPONSES
from statebus.formats.files._envelope import LISTS, history_key, holds_messages, labels, own_id
from statebus.formats.files._frameworks import is_response, is_stream_event
from statebus.formats.files._readers import CHAT_READERS
from statebus.formats.files._types import Found, Node, Prompt, as_name

_WRAPPERS = (
    *LISTS,
    *("request", "body", "params", "sessions", "chats", "threads", "llm_context", "kwargs"),
)
_GEMINI_PROMPTS = ("systemInstruction", "system_instruction")
_PROMPTS = ("system", "instructions", "system_prompt", *_GEMINI_PROMPTS)
_ANSWERS = ("response", "output", "completion")
_CHAT_KEYS = ("chatId", "chat_id", "threadId")
_MAX_DEPTH = 8


def find(node: Node, name: str, depth: int = 0) -> list[Found]:
    """Return the conversations in a value. One with no id of its own has ``name`` and its place."""
    value = node.value
    if depth > _MAX_DEPTH or not isinstance(value, dict | list) or is_stream_event(value):
        return []
    if isinstance(value, list):
        if holds_messages(value) and not any(map(history_key, value)):
            return [Found(name, node, node.children())]
        return _in_list(node, name, depth)
    name = own_id(value, name)
    for reader in CHAT_READERS:
        if reader.recognises(value):
            return [reader.read(node, name)._replace(format=reader.format)]
    if key := history_key(value):
        return [_request(node, key, name)]
    found: list[Found] = []
    for key in value:
        if key not in _ANSWERS:
            inner = name if key in _WRAPPERS else as_name(f"{name}-{key}")
            found += find(node.child(key), inner, depth + 1)
    if len(found) == 1:
        found[0].messages.extend(_answers(node))
    elif not found:
        return [
            one
            for key in _ANSWERS
            if key in value
            for one in find(node.child(key), name, depth + 1)
        ]
    return found


def by_chat(found: Found) -> list[Found]:
    """Split the rows of a table of messages by the chat that each names, if they name several."""
    first = found.messages[0].value if found.messages else None
    key = next((key for key in _CHAT_KEYS if key in first), None) if type(first) is dict else None
    if key is None:
        return [found]
    chats: dict[str, list[Node]] = {}
    chat = ""
    for row in found.messages:
        chat = (as_name(row.value.get(key)) if isinstance(row.value, dict) else "") or chat
        chats.setdefault(chat, []).append(row)
    if len(chats) == 1:
        return [found]
    return [
        found._replace(
            id=own_id({"id": chat}, f"{found.id:.200}-{chat:.9}"), node=rows[0], messages=rows
        )
        for chat, rows in chats.items()
    ]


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


def _request(node: Node, key: str, name: str) -> Found:
    value, history = node.value, node.child(key)
    is_text = isinstance(history.value, str)
    entries = [_said("user", history)] if is_text else history.children()
    prompts = _prompts(node, _PROMPTS)
    if isinstance(value.get("config"), dict):  # Gemini's SDK takes the prompt there.
        prompts += _prompts(node.child("config"), _GEMINI_PROMPTS)
    for other in value:
        if other not in (key, "choices", *_ANSWERS) and holds_messages(value[other]):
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
    return Found(name, node, prompts + entries + answers, hint, labels(value))


def _prompts(node: Node, keys: tuple[str, ...]) -> list[Node]:
    given = (node.child(key) for key in keys if node.value.get(key))
    return [one.holding(Prompt(role="system", content=one.value)) for one in given]


def _is_last_asked(question: str, entries: list[Node]) -> bool:
    """Whether the history already ends with this question, or with it and its answer."""
    last = [entry.value for entry in entries[-2:] if isinstance(entry.value, dict)]
    return any(question in message.values() for message in last)


def _answers(node: Node) -> list[Node]:
    """Return the model's answer, where it was saved beside the request."""
    if node.value.keys() & {"choices", "candidates"} and is_response(node.value):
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
