"""Gemini contents as statebus messages.

A thought signature can sit on any part, and goes back on that part. It is a thinking block's
``signature``, and for every other block it is among the fields of its note.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from statebus import (
    Block,
    ImageBlock,
    Message,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus.errors import FormatError
from statebus.formats._foreign import standard_base64
from statebus.formats._wire import (
    GEMINI,
    Json,
    as_list,
    as_object,
    located,
    note_of,
    noted,
    other_fields,
    read_each,
    split_body,
    string,
)
from statebus.formats.gemini._spelling import respelled, snake
from statebus.values import dump_json

SIGNATURE = "thoughtSignature"
#: What Google says to send for a call that has no signature.
UNSIGNED = "skip_thought_signature_validator"
_ROLES: Json = {"user": "user", "model": "assistant", "function": "user", "tool": "user"}
#: A URL that other providers can fetch too. They cannot fetch a file that was uploaded to Gemini.
_PUBLIC = re.compile(r"https?://(?!generativelanguage\.)")
#: The fields that say what a part is, beside text and a function's call or response.
OPAQUE_KINDS = (
    *("inlineData", "fileData", "executableCode", "codeExecutionResult"),
    *("toolCall", "toolResponse", "audioTranscription"),
)


def from_request(body: object) -> list[Message]:
    """Read a request body, the SDK's arguments, or the ``contents`` alone.

    Dicts may be in camelCase or snake_case, and the SDK's objects work too. The system instruction
    becomes the first message, and model contents in a row become one message. Raises `FormatError`,
    naming the content, for what is not in this format.
    """
    fields, history = split_body(body, "contents")
    reader = _Reader()
    with located("the system instruction"):
        reader.read_instruction(fields)
    with located("contents"):
        contents = _as_contents(history)
    read_each(contents, "contents", reader.read)
    with located("the last of the contents"):
        reader.end_reply()
    return reader.messages


def _as_contents(history: object) -> list[Any]:
    """Accept what the SDK does: one content, bare text and parts, and lists of a user's parts."""
    if isinstance(history, str | Mapping) or hasattr(history, "model_dump"):
        history = [history]
    contents: list[Any] = []
    gathered: Json = {}
    for entry in as_list(history, "'contents'"):
        if isinstance(entry, str):
            entry = {"text": entry}
        elif isinstance(entry, list):
            entry = {"role": "user", "parts": entry}
        elif hasattr(entry, "model_dump"):
            entry = as_object(entry, "each entry")
        if not isinstance(entry, Mapping) or not entry or entry.keys() & {"parts", "role"}:
            contents.append(entry)
            continue
        role = "model" if entry.get("functionCall") or entry.get("function_call") else "user"
        if not contents or contents[-1] is not gathered or gathered["role"] != role:
            contents.append(gathered := {"role": role, "parts": []})
        gathered["parts"].append(entry)
    return contents


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.open: list[ToolUseBlock] = []
        self.names: Counter[str] = Counter()
        #: The blocks of the model contents that continue the last message, until `end_reply`.
        self.continued: list[Block] = []

    def read_instruction(self, fields: Mapping[str, Any]) -> None:
        config = fields.get("config")
        for name in ("systemInstruction", "system_instruction"):
            inner = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
            if given := fields.get(name) or inner:
                parts = [part for content in _as_contents(given) for part in _parts(content)]
                blocks = [read_part(respelled(part, "a part")) for part in parts]
                extra = noted(GEMINI, list=not isinstance(given, str))
                self.messages.append(Message.system(blocks, extra=extra))
                return

    def read(self, content: Mapping[str, Any]) -> None:
        given = string(content, "role") if content.get("role") else None
        if given is not None and given not in _ROLES:
            raise FormatError(f"the role {given!r:.60} is not user or model")
        role, parts = _ROLES[given or "user"], _parts(content)
        previous = self.messages[-1] if self.messages else None
        joins = previous is not None and previous.role == role == "assistant"
        if role == "assistant" and not joins:
            self.open = []
        if not joins:
            self.end_reply()
            self.names.clear()
        blocks = [self.block(respelled(part, "a part")) for part in parts]
        if joins:
            Message(role, blocks)  # Checked now, so that an error names this content.
            self.continued += blocks
            return
        extra = noted(
            GEMINI,
            role=given not in ("user", "model") and (given or "absent"),
            opens=role == "assistant" and (previous is None or previous.role == "system"),
            snake=any("_" in key for part in parts for key in part),
        )
        self.messages.append(Message(role, blocks, extra=extra))

    def end_reply(self) -> None:
        if self.continued:
            start = self.messages[-1]
            self.messages[-1] = start.replace(content=[*start.content, *self.continued])
            self.continued = []

    def block(self, part: Json) -> Block:
        if "functionResponse" in part:
            return self.result(part)
        block = read_part(part)
        if isinstance(block, ToolUseBlock):
            if not note_of(block, GEMINI).get("has_id"):
                block = block.replace(id=self.made_up_id(block.name))
            self.open.append(block)
        return block

    def made_up_id(self, name: str) -> str:
        """Number a content's calls or results by name, so that they match even if read apart."""
        self.names[name] += 1
        return f"{name}_{self.names[name]}"

    def result(self, part: Json) -> ToolResultBlock:
        answer = as_object(part["functionResponse"], "'functionResponse'")
        name, given_id = string(answer, "name"), answer.get("id") and string(answer, "id")
        # Ids are optional on both sides. Without them, calls of one name are answered in order.
        fitting = [call for call in self.open if call.id == given_id] or [
            call
            for call in self.open
            if call.name == name and not (given_id and note_of(call, GEMINI).get("has_id"))
        ]
        if fitting:
            self.open.remove(fitting[0])
        response = as_object(answer.get("response", {}), "'response'")
        key = next(iter(response)) if len(response) == 1 else None
        is_text = key in ("output", "error") and isinstance(response[key], str)
        text = response[str(key)] if is_text else dump_json(other_fields(response, ()))
        media = [read_part(item) for item in _parts(answer)]
        call_id = fitting[0].id if fitting else given_id or self.made_up_id(name)
        extra = noted(
            GEMINI,
            name=name,
            id=given_id,
            json=not is_text,
            fields=other_fields(part, ("functionResponse",)),
            inner=other_fields(answer, ("id", "name", "response", "parts")),
        )
        failed = (is_text and key == "error") or bool(response.get("error"))
        return ToolResultBlock(
            call_id, [TextBlock(text), *media] if media else text, is_error=failed, extra=extra
        )


def _parts(content: object) -> list[Mapping[str, Any]]:
    fields = as_object(content, "a content")
    if "content" in fields and "parts" not in fields:
        raise FormatError("a Gemini content has 'parts', not 'content'")
    parts = fields.get("parts") or []
    listed = [parts] if isinstance(parts, str | Mapping) else as_list(parts, "'parts'")
    return [_as_part(part) for part in listed]


def _as_part(given: object) -> Mapping[str, Any]:
    """In a part's place the SDK takes text, the `File` of an upload, or a bare `FileData`."""
    part = {"text": given} if isinstance(given, str) else as_object(given, "a part")
    if "uri" in part:
        file = respelled(part, "a file")
        return {"fileData": {"fileUri": string(file, "uri"), "mimeType": string(file, "mimeType")}}
    if "fileUri" in part or "file_uri" in part:
        return {"fileData": respelled(part, "a file")}
    return part


def read_part(part: Mapping[str, Any]) -> Block:
    """Read any part but a function's response. Its names must be in camelCase."""
    if "functionCall" in part:
        return _call(part)
    if "text" in part and part.get("thought"):
        fields = other_fields(part, ("text", "thought", SIGNATURE))
        extra = noted(GEMINI, own=True, fields=fields)
        return ThinkingBlock(string(part, "text"), part.get(SIGNATURE) or None, extra=extra)
    if "text" in part:
        extra = noted(GEMINI, fields=other_fields(part, ("text",)))
        return TextBlock(string(part, "text"), extra=extra)
    blob = as_object(part.get("inlineData", {}), "'inlineData'")
    if str(blob.get("mimeType")).startswith("image/"):
        inner = other_fields(blob, ("mimeType", "data"))
        extra = noted(GEMINI, fields=other_fields(part, ("inlineData",)), inner=inner)
        data = standard_base64(string(blob, "data"))
        return ImageBlock(data=data, media_type=string(blob, "mimeType"), extra=extra)
    file = as_object(part.get("fileData", {}), "'fileData'")
    if str(file.get("mimeType")).startswith("image/") and _PUBLIC.match(str(file.get("fileUri"))):
        inner = other_fields(file, ("mimeType", "fileUri"))
        extra = noted(GEMINI, fields=other_fields(part, ("fileData",)), inner=inner)
        return ImageBlock(file["fileUri"], media_type=file["mimeType"], extra=extra)
    if "type" in part or "content" in part:
        raise FormatError("a part with 'type' or 'content' belongs to another provider's format")
    kind = next((snake(key) for key in OPAQUE_KINDS if key in part), "gemini_part")
    return OpaqueBlock(kind, extra=noted(GEMINI, own=True, fields=other_fields(part, ())))


def _call(part: Mapping[str, Any]) -> ToolUseBlock:
    call = as_object(part["functionCall"], "'functionCall'")
    name = string(call, "name") if "name" in call else ""
    extra = noted(
        GEMINI,
        own=True,
        has_id=bool(call.get("id")),
        no_args="args" not in call,
        fields=other_fields(part, ("functionCall",)),
        inner=other_fields(call, ("id", "name", "args")),
    )
    block = ToolUseBlock(name, as_object(call.get("args", {}), "'args'"), extra=extra)
    return block.replace(id=string(call, "id")) if call.get("id") else block
