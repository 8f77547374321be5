"""Reading the UI messages that a client posts."""

import base64
import binascii
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from statebus import Block, ImageBlock, ImmutableState, TextBlock
from statebus.errors import InvalidValueError
from statebus.values import thaw
from statebus.web._ai_sdk._chunks import is_same_json
from statebus.web._ai_sdk._messages import REPLY, parsable
from statebus.web._answers import Answer, edited_input
from statebus.web._attachments import Addresses
from statebus.web._http import objects, offered_tool, optional, optional_ids, required
from statebus.web._show import Json, Show, hides_call
from statebus.web._submission import FileId, Result, Said, Upload

#: A piece of a URL that ends in no half escape. Decoding takes forty bytes for each escape in it.
_PIECE = re.compile(rb".{1,65536}[^%]*", re.DOTALL)


class Posted(NamedTuple):
    id: str
    role: str
    parts: Sequence[Json]

    def said(self, addresses: Addresses) -> Said:
        if self.id.endswith(REPLY):
            raise InvalidValueError(f"id: only a reply's id may end in {REPLY!r}", "id")
        parts = [_block(part, addresses) for part in self.parts]
        # A message with only files comes with an empty text, which providers refuse.
        parts = [part for part in parts if not isinstance(part, TextBlock) or part.text.strip()]
        if not parts:
            raise InvalidValueError("parts: the message is empty", "parts")
        return Said(self.id, parts)

    def calls(self) -> Iterator[tuple[str, Json]]:
        for part in self.parts:
            if "toolCallId" in part:
                yield required(part, "toolCallId", str), part


def history_of(body: Json) -> list[Posted]:
    history = []
    for item in objects(body, "messages"):
        id, role = required(item, "id", str), required(item, "role", str)
        if role not in ("system", "user", "assistant"):
            raise InvalidValueError("role: expected 'system', 'user' or 'assistant'", "role")
        history.append(Posted(id, role, objects(item, "parts")))
    return history


def seen_of(body: Json) -> set[str] | None:
    """Return the questions that a tab has shown. A reply's id names its question as stored."""
    ids = optional_ids(body, "seen")
    return None if ids is None else {id.removesuffix(REPLY) for id in ids}


def answer_of(state: ImmutableState, key: str, part: Json, inputs: Json, show: Show) -> Answer:
    """Edited arguments are in the body's ``inputs``, in the approval, or in the part itself."""
    approval = required(part, "approval", dict)
    approved = required(approval, "approved", bool)
    edited = edited_input({"input": inputs[key]} if key in inputs else approval, "input", approved)
    record = state.tool_calls.get(key)
    if approved and edited is None and record is not None and "input" in part:
        shown = required(part, "input", dict)
        stored = parsable(thaw(record.call.input))
        # To compare with hidden arguments would tell the client whether it has guessed them.
        is_same = not hides_call(state, key, show) and is_same_json(stored, shown)
        edited = None if is_same else shown
    return Answer(key, approved, None if approved else optional(approval, "reason", str), edited)


def result_of(key: str, part: Json) -> Result | None:
    if part.get("state") == "output-error":
        return Result(key, required(part, "errorText", str), is_error=True)
    if part.get("state") == "output-available" and not part.get("preliminary"):
        return Result(key, part.get("output"))
    return None


def tools_of(body: Json) -> list[Json]:
    """Read assistant-ui's description of the tools that the page runs."""
    described = required(body, "tools", dict)
    return [offered_tool(name, required(described, name, dict)) for name in described]


def _block(part: Json, addresses: Addresses) -> Block | FileId | Upload:
    if part.get("type") == "text":
        return TextBlock(required(part, "text", str))
    if part.get("type") != "file":
        raise InvalidValueError("parts: a user's message takes only text and files", "parts")
    url, media_type = required(part, "url", str), optional(part, "mediaType", str) or ""
    if id := addresses.file_at(url):
        return FileId(id)
    if url.startswith("data:"):
        declared, data = _data_at(url)
        return Upload(data, media_type or declared or None, optional(part, "filename", str) or None)
    if media_type.startswith("image/") and url.startswith(("https://", "http://")):
        return ImageBlock(url)
    raise InvalidValueError(
        "url: expected a data URL, the address of one of this session's files, or that of an image",
        "url",
    )


def _data_at(url: str) -> tuple[str, bytes]:
    header, comma, payload = url.removeprefix("data:").partition(",")
    if not comma:
        raise InvalidValueError("url: a data URL needs a comma before its data", "url")
    pieces = _PIECE.finditer(payload.encode(errors="replace"))
    data = b"".join(unquote_to_bytes(piece[0]) for piece in pieces)
    if not header.endswith(";base64"):
        return header, data
    try:
        return header.removesuffix(";base64"), base64.b64decode(data, validate=True)
    except binascii.Error as error:
        raise InvalidValueError(f"url: the data is not base64 ({error})", "url") from None
