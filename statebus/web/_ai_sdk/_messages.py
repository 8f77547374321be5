"""A session's state as the AI SDK's UI messages.

All that answers one user message, the question, is one UI message, the reply. Its id comes from
the question's alone, so it is known before the first token and outlives a crash or a regeneration.
The history and the stream are both made from what this module gives, and so they agree.
"""

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from statebus import (
    Block,
    FileBlock,
    ImageBlock,
    ImmutableState,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolResultBlock,
)
from statebus.errors import InvalidValueError
from statebus.values import dump_json, load_json, thaw
from statebus.web._attachments import Addresses
from statebus.web._cuts import has_message, is_busy, is_queued, is_users
from statebus.web._settings import Settings
from statebus.web._show import ERASED, Json, Show, hides, of_shown_calls, shown_values
from statebus.web._submission import is_client_call

REPLY = ":reply"
#: The question of whatever comes before the first user message. No message has this id.
START = ""
_MAX_PAGE = 8 * 2**20


def merged(old: object, new: object) -> object:
    """Merge as the client merges metadata: objects deeply, and anything else by replacing it."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


def parsable(value: object) -> object:
    """Wrap each object that has a key for which the client's parser would refuse a whole stream."""
    if isinstance(value, list):
        return [parsable(item) for item in value]
    if not isinstance(value, dict):
        return value
    constructor = value.get("constructor")
    if "__proto__" in value or (isinstance(constructor, dict) and "prototype" in constructor):
        return {"json": dump_json(value)}
    return {key: parsable(item) for key, item in value.items()}


def answer_to(state: ImmutableState, question: str, show: Show) -> range:
    """Return the places from after a question of the transcript up to the next one."""
    messages = state.messages
    start = 0 if question == START else state.index_of(question) + 1
    ends = (place for place in range(start, len(messages)) if is_users(messages[place], show))
    return range(start, next(ends, len(messages)))


def questions(state: ImmutableState, show: Show, before: int | None = None) -> Iterator[str]:
    """Give the ids of the questions that precede a place, newest first, and then `START`."""
    messages = state.messages
    for place in reversed(range(len(messages) if before is None else before)):
        if is_users(messages[place], show):
            yield messages[place].id
    yield START


@attrs.frozen
class Renderer:
    app: Settings
    addresses: Addresses

    def page(self, state: ImmutableState, before: int | None = None) -> tuple[list[Json], bool]:
        """Return the newest messages before a place, and whether earlier ones are left out."""
        groups = [[self._own(state, queued) for queued in state.inbox]] if before is None else []
        size, is_cut = 0, False
        for question in questions(state, self.app.show, before):
            group = list(self._exchange(state, question))
            is_first, size = not size, size + len(dump_json(group).encode())
            if is_cut := bool(group) and size > _MAX_PAGE and not is_first:
                break
            groups.append(group)
        return [message for group in reversed(groups) for message in group if message], is_cut

    def _exchange(self, state: ImmutableState, question: str) -> Iterator[Json]:
        if question != START:
            yield self._own(state, state.messages[state.index_of(question)])
        places = answer_to(state, question, self.app.show)
        # They go first, since the client acts only on the calls of its last message.
        system = [m for m in state.messages[places.start : places.stop] if m.role == "system"]
        yield from (self._own(state, m) for m in system if not hides(m, self.app.show))
        parts = self.stored_parts(state, places) + self.draft_parts(state, places)
        metadata = self.reply_metadata(state, places)
        # An empty reply is the page's only way back to those that it replaced.
        if parts or (question != START and metadata["alternativeIndex"]):
            yield {
                "id": question + REPLY,
                "role": "assistant",
                "metadata": metadata,
                "parts": parts,
            }

    def _own(self, state: ImmutableState, message: Message) -> Json:
        """Show a user's or a system message. One that is hidden gives nothing."""
        if hides(message, self.app.show):
            return {}
        queued = is_queued(state, message.id)
        parts = [_text(ERASED)] if message.erased else self._content(message.content)
        metadata = _alternatives(
            [message.id] if queued else state.alternatives(message.id), message
        )
        metadata |= {"erased": message.erased, "queued": queued, "custom": self._custom([message])}
        parts = parts or [_text("")]  # The client refuses a message with no parts.
        return {"id": message.id, "role": message.role, "metadata": metadata, "parts": parts}

    def reply_metadata(self, state: ImmutableState, places: range | None) -> Json:
        """Every key is always there, since a stream can change one but cannot remove it.

        The reply to a question that is still queued has no ``places``.
        """
        show, stored = self.app.show, state.messages[places.start : places.stop] if places else []
        if stored:
            alternatives = _alternatives(state.alternatives(stored[0].id), stored[0])
        else:
            is_last = places is not None and places.stop == len(state.messages)
            alternatives = _alternatives(state.alternatives(None) if is_last else [], None)
        shown = [m for m in stored if m.role != "system" and not hides(m, show)]
        steps = [message for message in shown if message.role == "assistant"]
        keys = [call.key for step in steps for call in step.tool_calls]
        children = {key: state.children[key] for key in keys if key in state.children}
        return alternatives | {
            "interrupted": bool(steps) and steps[-1].interrupted,
            "erased": any(message.erased for message in shown),
            "children": of_shown_calls(state, children, show),
            "custom": self._custom(steps),
        }

    def _custom(self, messages: Sequence[Message]) -> object:
        custom: object = {}
        for message in messages:
            custom = merged(custom, shown_values(message.metadata, self.app.show.metadata))
        return parsable(custom)

    def stored_parts(self, state: ImmutableState, places: range) -> list[Json]:
        steps = [m for m in state.messages[places.start : places.stop] if m.role == "assistant"]
        is_newest = places.stop == len(state.messages) and state.draft is None
        parts = []
        for step in steps:
            records = [state.tool_calls[call.key] for call in step.tool_calls]
            if is_newest and step is steps[-1]:
                records = _decided(state, records)
            parts += self._step(state, step, records, "done")
        return parts

    def draft_parts(self, state: ImmutableState, places: range) -> list[Json]:
        """A draft's calls are left out, since a cut drops unfinished ones and a stream cannot."""
        draft = state.draft if places.stop == len(state.messages) else None
        return [] if draft is None else self._step(state, draft, [], "streaming")

    def _step(
        self, state: ImmutableState, message: Message, records: Sequence[ToolCall], stage: str
    ) -> list[Json]:
        if hides(message, self.app.show):
            return []
        parts = [_text(ERASED) | {"state": stage}] if message.erased else []
        for index, block in enumerate(message.content):
            if isinstance(block, TextBlock):
                parts.append(_text(block.text) | {"state": stage})
            elif isinstance(block, ThinkingBlock) and self.app.show.thinking:
                id = f"{message.id}:{index}"
                parts.append(
                    {"type": "reasoning", "id": id, "text": block.thinking, "state": stage}
                )
            elif file := self._file(block):
                if name := file.pop("filename", None):  # A stream has no field for it.
                    file["providerMetadata"] = {"statebus": {"filename": name}}
                parts.append(file)
        parts += [self._call(state, record) for record in records]
        is_empty = all(part.get("text") == "" for part in parts)
        return [] if is_empty else [{"type": "step-start"}, *parts]

    def _call(self, state: ImmutableState, record: ToolCall) -> Json:
        """Only a call that waits for the page is the client's, which would run any other again."""
        key = record.call.key
        part = {
            "type": f"tool-{record.call.name}",
            "toolCallId": key,
            "state": "input-available",
            "input": parsable(thaw(record.call.input)),
            "providerExecuted": not is_client_call(self.app, state, key),
        }
        if record.result is not None:
            return part | self._result(state, record, record.result)
        if record.status == "asking":
            return part | {"state": "approval-requested", "approval": {"id": key}}
        if (progress := state.tool_progress.get(key)) is not None:
            return part | {"state": "output-available", "output": progress, "preliminary": True}
        return part

    def _result(self, state: ImmutableState, record: ToolCall, result: ToolResultBlock) -> Json:
        holder = _holder(state, record)
        if holder is None or hides(holder, self.app.show):
            return {"state": "output-available", "output": None}
        text = ERASED if holder.erased else result.text
        if record.outcome == "denied":
            approval = {"id": record.call.key, "approved": False, "reason": text}
            return {"state": "output-denied", "approval": approval}
        if result.is_error:
            return {"state": "output-error", "errorText": text}
        if holder.erased or isinstance(result.content, str):
            return {"state": "output-available", "output": _structured(text)}
        return {"state": "output-available", "output": self._content(result.content)}

    def _content(self, blocks: Sequence[Block]) -> list[Json]:
        parts = (_text(b.text) if isinstance(b, TextBlock) else self._file(b) for b in blocks)
        return [part for part in parts if part]

    def _file(self, block: Block) -> Json | None:
        if isinstance(block, FileBlock):
            file = {"type": "file", "mediaType": block.media_type, "url": self.addresses.of(block)}
            return file | ({"filename": block.name} if block.name else {})
        if isinstance(block, ImageBlock) and (block.data or block.url):
            url = f"data:{block.media_type};base64,{block.data}" if block.data else block.url
            return {"type": "file", "mediaType": block.media_type or "image/*", "url": url}
        return None


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _alternatives(ids: Sequence[str], present: Message | None) -> Json:
    """A reply of which nothing is stored yet comes after all the others."""
    index = len(ids) if present is None else ids.index(present.id)
    return {"alternatives": list(ids), "alternativeIndex": index}


def _decided(state: ImmutableState, records: list[ToolCall]) -> list[ToolCall]:
    """Leave out the last calls while the agent has yet to reach them.

    It is not yet known whose they are, and the client posts no answer while it shows an open call.
    """
    is_waiting = any(record.status in ("asking", "submitted") for record in records)
    if is_waiting or is_busy(state):
        while records and records[-1].status == "pending":
            records = records[:-1]
    return records


def _holder(state: ImmutableState, record: ToolCall) -> Message | None:
    """Find the message with a call's latest result. The record names only that of its first."""
    if (first := record.result_message_id) is None or not has_message(state, first):
        return None
    later = (state.messages[place] for place in range(state.index_of(first), len(state.messages)))
    return next((message for message in later if record.result in message.tool_results), None)


def _structured(text: str) -> object:
    """A tool's object or list is stored as JSON text, and a page expects it as it was."""
    if text.startswith(("{", "[")):
        with contextlib.suppress(InvalidValueError):
            value = load_json(text)
            # Other text only looks like JSON, or would be refused, and stays as it is.
            if dump_json(parsable(value)) == text:
                return value
    return text
