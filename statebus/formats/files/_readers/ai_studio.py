"""The prompts that Google AI Studio saves to Drive. Each chunk is one part of a message."""

from typing import Any

from statebus.formats._wire import Json, as_object
from statebus.formats.files._envelope import labels, own_id
from statebus.formats.files._frameworks import take_role
from statebus.formats.files._readers.gemini import entries, listed
from statebus.formats.files._types import Calls, Entry, Found, Node

#: The fields of a chunk that are parts as they stand.
_PARTS = ("executableCode", "codeExecutionResult", "functionCall", "functionResponse", "fileData")


def is_chat(value: Json) -> bool:
    prompt = value.get("chunkedPrompt")
    return isinstance(prompt, dict) and isinstance(prompt.get("chunks"), list)


def read_chat(node: Node, name: str) -> Found:
    value, prompt = node.value, node.child("chunkedPrompt")
    chunks = prompt.child("chunks").children()
    if told := value.get("systemInstruction"):
        fields = told if isinstance(told, dict) else {"text": told}
        chunks.insert(0, node.child("systemInstruction").holding(fields | {"role": "system"}))
    for pending in listed(prompt.value.get("pendingInputs")):
        if isinstance(pending, dict) and pending.get("text"):
            prompt.child("pendingInputs").skip_bookkeeping("text that was typed and never sent")
    settings = value.get("runSettings")
    model = {"model": settings.get("model")} if isinstance(settings, dict) else {}
    return Found(own_id(value, name), node, chunks, None, labels(model | value), _read_chunk)


def _read_chunk(node: Node, calls: Calls) -> list[Entry]:
    rest = dict(as_object(node.value, "a chunk"))
    role, parts = take_role(rest), _take_text(rest)
    for key in list(rest):
        if key.startswith("inline"):
            parts += _unless_in(parts, {"inlineData": rest.pop(key)})
        elif key in _PARTS:
            parts += _unless_in(parts, {key: rest.pop(key)})
        elif key.startswith("drive") or key == "youtubeVideo":
            node.report(f"skipped: a {key!r:.40}, which names a file that is kept elsewhere")
        elif key == "errorMessage":
            node.skip_bookkeeping("an error that AI Studio showed")
    return entries(node, role, parts, rest)


def _take_text(rest: Json) -> list[Any]:
    """``parts`` has the text again, as it was streamed. Only it has the signatures in place."""
    text, parts = rest.pop("text", None), listed(rest.pop("parts", None))
    is_plain = all(type(part) is dict and part.keys() <= {"text", "thought"} for part in parts)
    streamed = "".join(part.get("text", "") for part in parts if type(part) is dict)
    if text and (is_plain or streamed != text):  # The user may have edited the text since.
        parts = [{"text": text}, *(part for part in parts if "text" not in part)]
    thought = {"thought": True} if rest.pop("isThought", False) else {}
    return [part | thought if "text" in part else part for part in parts]


def _unless_in(parts: list[Any], part: Json) -> list[Json]:
    return [] if any(part.items() <= other.items() for other in parts) else [part]
