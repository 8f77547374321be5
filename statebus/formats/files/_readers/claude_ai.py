"""Claude.ai's export, in which a reply holds all its calls and their results.

Its parts look like the API's blocks and are not: ids may be null, citations have another shape, and
a result may hold types that the API refuses. So each block is built anew.
"""

from typing import Any

from statebus.errors import FormatError
from statebus.formats._wire import Json, as_list
from statebus.formats.files._content import read_parts, said, text_part, thinking_part
from statebus.formats.files._envelope import labels, own_id
from statebus.formats.files._frameworks import take_role
from statebus.formats.files._media import NAMED_UPLOAD, text_document
from statebus.formats.files._parts import call_block, result_block
from statebus.formats.files._readers._trees import shown_branch
from statebus.formats.files._types import Calls, Entry, Found, Node, as_name, keyword
from statebus.values import dump_json

_NO_PARENT = "00000000-0000-4000-8000-000000000000"
_READ = ("type", "text", "thinking", "id", "name", "input", "tool_use_id", "content", "is_error")


def is_chat(value: Json) -> bool:
    messages = value.get("chat_messages")
    if not isinstance(messages, list):
        return False
    return any(type(one) is dict and is_message(one) for one in messages) or (
        "uuid" in value and not messages
    )


def is_message(value: Json) -> bool:
    if "sender" not in value or keyword(value["sender"]) not in ("human", "assistant"):
        return False
    return "text" in value and ("uuid" in value or isinstance(value.get("content"), list))


def read_chat(node: Node, name: str) -> Found:
    value, messages = node.value, node.child("chat_messages").children()
    by_id = {_link(one.value, "uuid"): one for one in messages}
    parents = {key: _link(one.value, "parent_message_uuid") for key, one in by_id.items()}
    # Older exports have no links, and hold only the branch that was shown.
    if len(by_id) == len(messages) and "" not in by_id and any(parents.values()):
        messages = shown_branch(by_id, parents, value.get("current_leaf_message_uuid"))
    return Found(own_id(value, name), node, messages, None, labels(value))


def _link(message: object, key: str) -> str:
    uuid = as_name(message.get(key)) if isinstance(message, dict) else ""
    return "" if uuid == _NO_PARENT else uuid


def read_message(node: Node, calls: Calls) -> list[Entry]:
    rest = dict(node.value)
    role, text = take_role(rest), rest.pop("text")
    # ``text`` repeats the text parts, with a notice in place of each other part.
    parts = rest.pop("content", None) or [text or ""]
    attachments = as_list(rest.pop("attachments", None) or [], "'attachments'")
    blocks = read_parts(attachments, _attachment, ("extracted_content",), node, rest)
    parts = [parts] if isinstance(parts, str) else as_list(parts, "'content'")
    blocks += read_parts(parts, lambda part: _part(part, calls, node), _READ, node, rest)
    attached = list(map(_file_name, attachments))
    for file in as_list(rest.get("files") or [], "'files'"):
        if _file_name(file) not in attached:
            node.report(NAMED_UPLOAD)
    if not blocks:
        node.skip_bookkeeping("a message with no text")
    return said(node, role, blocks, rest)


def _file_name(file: object) -> str:
    return as_name(file.get("file_name")) if isinstance(file, dict) else ""


def _attachment(attachment: Json) -> list[Json]:
    if not isinstance(text := attachment.get("extracted_content"), str) or not text.strip():
        raise FormatError("an attachment whose text is not in the export")
    return [text_document(text, _file_name(attachment))]


def _part(part: Json, calls: Calls, node: Node) -> list[Json]:
    match kind := keyword(part.get("type")):
        case "text" | "voice_note":
            return [text_part(part["text"])] if part.get("text") else []
        case "thinking":
            return [thinking_part(part["thinking"])] if part.get("thinking") else []
        case "tool_use":
            return [call_block({key: part.get(key) for key in _READ}, calls, node)]
        case "tool_result":
            return [result_block(part | {"content": _result_text(part.get("content"), node)})]
        case "token_budget" | "flag" | "injected_prompt_block":
            node.skip_bookkeeping(f"a {kind!r} part")
            return []
    raise FormatError(f"a {kind!r:.40} part holds nothing that can be read")


def _result_text(content: Any, node: Node) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "knowledge"}:
                found = (part.get(key) for key in ("title", "url", "text"))
                texts.append("\n".join(text for text in found if text and isinstance(text, str)))
            case {"type": "image"}:
                node.report("skipped: an image in a tool's result")
            case _:
                texts.append(dump_json(part))
    return "\n\n".join(texts)
