"""Responses items that an app saved without their ids."""

from statebus.formats._wire import Json
from statebus.formats.files._content import set_aside, thinking_part


def without_id(item: Json) -> Json:
    """Return an item that has no id in a form that needs none.

    A reply becomes plain text. Reasoning that is not encrypted becomes thinking, and is not sent.
    """
    if item.get("type") == "reasoning" and not item.get("encrypted_content"):
        texts = [*_texts(item.pop("summary", None)), *_texts(item.pop("content", None))]
        return item | {
            "type": None,
            "role": "assistant",
            "content": [thinking_part("\n\n".join(texts))],
        }
    parts = item.get("content")
    if (
        item.get("role") == "assistant"
        and type(parts) is list
        and len(texts := _texts(parts)) == len(parts)
    ):
        for part in parts:
            set_aside({key: part[key] for key in part if key not in ("type", "text")}, item)
        item.pop("status", None)
        return item | {"content": "".join(texts)}
    return item


def _texts(parts: object) -> list[str]:
    found = (
        [part.get("text") for part in parts if type(part) is dict] if type(parts) is list else []
    )
    return [text for text in found if isinstance(text, str)]
