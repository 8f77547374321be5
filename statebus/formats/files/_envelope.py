"""What stands around a list of messages: the key that holds it, and a conversation's labels."""

from typing import Any

from statebus.formats._wire import Json
from statebus.formats.files._frameworks import is_message
from statebus.formats.files._types import as_name, first_of

SESSION_KEYS = ("session_id", "sessionId", "conversation_id", "conversationId", "thread_id")
LISTS = (
    *("messages", "input", "history", "conversation", "conversations", "chat_history"),
    *("chat_messages", "contents", "items", "turns", "traj", "trajectory", "dialog", "dialogue"),
    *("chat", "thread", "transcript", "prompt", "data"),
)
_DESCRIBING = ("title", "name", "model", "user", "user_id")
_MAX_METADATA = 32


def history_key(value: Any) -> str | None:
    """Return the usual key under which an object holds its messages."""
    if isinstance(value, dict):
        for key in LISTS:
            if key in value and holds_messages(value[key]):
                return key
        if isinstance(value.get("input"), str) and value.keys() & {"model", "instructions"}:
            return "input"
    return None


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def own_id(value: Json, name: str) -> str:
    given = first_of(value, (*SESSION_KEYS, "id", "uuid", "custom_id"))
    # A number is unique in its own file at most.
    own = as_name(given)
    return name if not own or (own.isdigit() and len(own) < 10) else own


def labels(value: Json) -> Json:
    own = value.get("metadata")
    given = {key: value.get(key) for key in _DESCRIBING} | (own if isinstance(own, dict) else {})
    kept = [(key, item) for key, item in given.items() if _is_label(key, item)]
    return dict(kept[:_MAX_METADATA])


def _is_label(key: str, item: object) -> bool:
    is_short = isinstance(item, str) and 0 < len(item) <= 1000
    is_number = isinstance(item, int | float) and abs(item) < 2**63
    return key == as_name(key) != "" and (is_short or is_number)
