"""ChatGPT's export, in which a chat is a tree of messages under ``mapping``.

An assistant message whose ``recipient`` is not "all" is a call of that tool. Nothing links a tool's
message to its call but their order, and one call may be answered by several messages.
"""

from statebus import Source
from statebus.errors import FormatError
from statebus.formats._wire import Json, as_list, as_object
from statebus.formats.files._content import (
    merge_metadata,
    read_parts,
    said,
    set_aside,
    text_part,
    thinking_part,
)
from statebus.formats.files._envelope import labels, own_id
from statebus.formats.files._frameworks import take_role
from statebus.formats.files._media import NAMED_UPLOAD
from statebus.formats.files._parts import NO_ID, json_object
from statebus.formats.files._readers._trees import shown_branch
from statebus.formats.files._types import Calls, Entry, Found, Node, as_name

#: The fields in which one content type or another has its text.
_TEXTS = ("text", "result", "user_profile", "user_instructions", "model_set_context")
_CONTEXT = ("user_editable_context", "model_editable_context")
_BLANK = {"content_type": "text", "parts": [""]}
#: The o1 and o3 models' thinking is saved as the messages of a tool of this name.
_THINKING_TOOL = "a8km123"


def is_chat(value: Json) -> bool:
    mapping = value.get("mapping")
    if not isinstance(mapping, dict):
        return False
    return "current_node" in value or any(_message_in(step) for step in mapping.values())


def read_chat(node: Node, name: str) -> Found:
    steps = {str(step.path[-1]): step for step in node.child("mapping").children()}
    parents = {
        key: as_name(step.value.get("parent")) if isinstance(step.value, dict) else ""
        for key, step in steps.items()
    }
    messages = {key: step for key, step in steps.items() if _message_in(step.value)}
    branch = shown_branch(messages, parents, node.value.get("current_node"))
    shown = [step.child("message") for step in branch]
    return Found(own_id(node.value, name), node, shown, None, labels(node.value), _Chat().read)


def _message_in(step: object) -> bool:
    return isinstance(step, dict) and bool(step.get("message"))


class _Chat:
    def __init__(self) -> None:
        #: The calls of this turn that have no result yet.
        self._waiting: list[Json] = []
        #: If a tool spoke last, its result and the metadata of that result's message.
        self._latest: tuple[Json, Json] | None = None
        #: The names that the tool of that result has had, as a recipient and as an author.
        self._latest_names: set[str] = set()

    def read(self, node: Node, calls: Calls) -> list[Entry]:
        rest = dict(as_object(node.value, "a message"))
        author = rest.get("author")
        tool = as_name(author.get("name")) if isinstance(author, dict) else ""
        role, content = take_role(rest), _content(rest)
        kind, recipient = content.get("content_type"), as_name(rest.get("recipient"))
        if kind == "reasoning_recap":
            node.skip_bookkeeping("a note of how long the model thought")
            return []
        blocks = _blocks(content, node, rest)
        _report_uploads(node, rest)
        if role == "tool" and tool == _THINKING_TOOL:
            role, kind = "assistant", "thoughts"
            blocks = [thinking_part(block["text"]) for block in blocks]
        if role == "tool":
            return self._result(node, tool, blocks, kind == "system_error", rest)
        if role == "assistant" and recipient not in ("", "all") and kind != "thoughts":
            text = "".join(block["text"] for block in blocks)
            given = json_object(text) if text.lstrip().startswith("{") else None
            call = {"type": "tool_use", "id": calls.new_id(), "name": recipient}
            blocks = [call | {"input": {"input": text} if given is None else given}]
            self._waiting = [*([] if self._latest else self._waiting), *blocks]
        elif not blocks:
            node.skip_bookkeeping("a message with no text")
            return []
        elif role != "system" and kind != "thoughts":
            self._waiting = []
        self._latest = None
        role = "system" if kind in _CONTEXT or role == "developer" else role
        return said(node, role, blocks, rest, **_source(role, rest))

    def _result(
        self, node: Node, tool: str, blocks: list[Json], failed: bool, rest: Json
    ) -> list[Entry]:
        text = "\n\n".join(block["text"] for block in blocks)
        error: Json = {"is_error": True} if failed else {}
        named = [call for call in self._waiting if _family(call["name"]) == _family(tool)]
        if not named and self._latest and _family(tool) in self._latest_names:
            result, metadata = self._latest
            result["content"] = "\n\n".join(filter(None, (result["content"], text)))
            result.update(error)
            merge_metadata(metadata, rest)
            return []
        if call := next(iter(named or self._waiting), None):
            self._waiting.remove(call)
        elif not text:
            node.skip_bookkeeping("a message with no text")
            return []
        # ChatGPT runs some tools unasked, such as the one that reads an upload.
        call_id = call["id"] if call else f"{NO_ID}{tool}"
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text, **error}
        entries = said(node, "user", [result], rest)
        self._latest = (result, entries[0].options.setdefault("metadata", {})) if call else None
        self._latest_names = {"", _family(tool), _family(call["name"]) if call else ""}
        return entries


def _family(tool: str) -> str:
    return tool.partition(".")[0]


def _report_uploads(node: Node, rest: Json) -> None:
    """Report the uploads that no part names. An image, which has a width, is a part as well."""
    match rest:
        case {"metadata": {"attachments": list(uploads)}}:
            for upload in uploads:
                if isinstance(upload, dict) and not upload.get("width"):
                    node.report(NAMED_UPLOAD)


def _content(rest: Json) -> Json:
    content = rest.pop("content", None)
    if isinstance(content, str | list):
        return {"parts": [content] if isinstance(content, str) else content}
    match rest:
        # Older exports have the user's custom instructions only in a blank message's metadata.
        case {"metadata": {"user_context_message_data": dict(told)}} if content == _BLANK:
            return {"text": "\n\n".join(text for text in told.values() if isinstance(text, str))}
    return dict(as_object(content, "'content'"))


def _blocks(content: Json, node: Node, rest: Json) -> list[Json]:
    kind = content.pop("content_type", None)
    if kind == "thoughts":
        thoughts = as_list(content.pop("thoughts", []), "'thoughts'")
        texts = [one.get(key) for one in thoughts for key in ("summary", "content")]
        text = "\n\n".join(filter(None, texts))
        return [thinking_part(text)] if text else []
    if content.keys().isdisjoint(("parts", *_TEXTS)):
        raise FormatError(f"the content type {kind!r:.40} has no text")
    texts = [text for key in _TEXTS if (text := content.pop(key, None))]
    parts = as_list(content.pop("parts", None) or [], "'parts'")
    set_aside(content, rest)
    parts = ["\n\n".join(texts), *parts]
    return read_parts(parts, _part, ("type", "content_type", "text"), node, rest)


def _part(part: Json) -> list[Json]:
    if isinstance(text := part.get("text"), str):
        return [text_part(text)] if text.strip() else []
    raise FormatError(f"the {part.get('content_type')!r:.60} names a file that is kept elsewhere")


def _source(role: str, rest: Json) -> Json:
    match rest:
        case {"metadata": {"model_slug": str(model)}} if role == "assistant":
            return {"source": Source("model", provider="openai", model=model)}
    return {}
