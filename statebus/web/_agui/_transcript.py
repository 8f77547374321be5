"""A session's messages as AG-UI messages.

A call is known by its key, since providers' ids repeat.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from statebus import (
    Block,
    FileBlock,
    ImageBlock,
    ImmutableState,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolCall,
)
from statebus.values import dump_json
from statebus.web._attachments import RASTER, Addresses, essence
from statebus.web._show import ERASED, Json, Show, hides

#: The client refuses a frame of over 10 MB, so the oldest messages are left out of a longer one.
_MAX_SNAPSHOT = 8 * 2**20


class Text(NamedTuple):
    """A reply's words or its reasoning. The names of its events begin with ``prefix``."""

    id: str
    prefix: str
    role: str
    text: str


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Transcript(NamedTuple):
    show: Show
    addresses: Addresses

    def snapshot(
        self, state: ImmutableState, streaming: Sequence[Call] = (), mark: Json | None = None
    ) -> list[Json]:
        """Return the transcript, the draft with its ``streaming`` calls, and then the inbox.

        Each of the user's messages gets ``mark`` as its metadata.
        """
        answers = _answered_keys(state)
        groups, size = [], 0
        for message in reversed(state.inbox):
            group = self._messages(message, (), mark)
            if (size + (more := len(dump_json(group).encode()))) <= _MAX_SNAPSHOT:
                size += more
                groups.append(group)
        if draft := self.draft(state):
            groups.append(self._reply(draft, streaming))
        for message in reversed(state.messages):
            group = self._messages(message, answers.get(message.id, ()), mark)
            if (size := size + len(dump_json(group).encode())) > _MAX_SNAPSHOT:
                break
            groups.append(group)
        return [message for group in reversed(groups) for message in group]

    def draft(self, state: ImmutableState) -> Message | None:
        draft = state.draft
        return None if draft is None or hides(draft, self.show) else draft

    def texts(self, reply: Message) -> Iterator[Text]:
        if self.show.thinking:
            thoughts = [b.thinking for b in reply.content if isinstance(b, ThinkingBlock)]
            yield Text(f"{reply.id}:thinking", "REASONING", "reasoning", "".join(thoughts))
        yield Text(reply.id, "TEXT", "assistant", self._text(reply))

    def _text(self, message: Message) -> str:
        """Only users' and tools' messages can have parts, so here a file is a line of the text."""
        if message.erased:
            return ERASED
        return "".join(
            block.text
            if isinstance(block, TextBlock)
            else f"\n{block.name or 'File'}: {self.addresses.of(block)}\n"
            for block in message.content
            if isinstance(block, TextBlock | FileBlock)
        )

    def _messages(self, message: Message, answers: Sequence[str], mark: Json | None) -> list[Json]:
        if hides(message, self.show):
            return []
        if message.role == "assistant":
            return self._reply(message, stored_calls(message))
        if message.role == "system" or (message.erased and not message.content):
            content: str | list[Json] = self._text(message)
        else:
            content = content_of(message.content, self.addresses)
        own: Json = {"id": message.id, "role": message.role, "content": content}
        if mark and message.role == "user":
            own["metadata"] = mark
        return [*results(message, answers, self.addresses), *([own] if content else [])]

    def _reply(self, message: Message, calls: Sequence[Call]) -> list[Json]:
        parts: list[Json] = [
            {"id": part.id, "role": part.role, "content": part.text} for part in self.texts(message)
        ]
        if calls:
            parts[-1]["toolCalls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in calls
            ]
        return [part for part in parts if part["content"] or "toolCalls" in part]


def stored_calls(message: Message) -> list[Call]:
    return [Call(call.key, call.name, dump_json(call.input)) for call in message.tool_calls]


def _answered_keys(state: ImmutableState) -> dict[str, list[str]]:
    """Return, by message id, the key of the call that each result answers.

    A call's record names only the message of its first result. Any later result follows one that
    said "running". A removed call has only its id.
    """
    calls = state.tool_calls
    first_answered: dict[str | None, list[ToolCall]] = {}
    for record in calls.values():
        first_answered.setdefault(record.result_message_id, []).append(record)
    answers: dict[str, list[str]] = {}
    running: list[tuple[str, str]] = []
    for message in state.messages:
        for result in message.tool_results:
            keys, id = answers.setdefault(message.id, []), result.tool_use_id
            records = sorted(first_answered.get(message.id, ()), key=lambda r: r.result != result)
            candidates = [(r.call.id, r.call.key) for r in records] + running[::-1]
            fitting = [key for call_id, key in candidates if call_id == id and key not in keys]
            key = result.call_key if result.call_key in fitting else next(iter(fitting), id)
            keys.append(key)
            running = [call for call in running if call != (id, key)]
            if result.extra.get("status") == "running":
                running.append((id, key))
    return answers


def results(message: Message, answers: Sequence[str], addresses: Addresses) -> Iterator[Json]:
    for index, (key, result) in enumerate(zip(answers, message.tool_results, strict=True)):
        id = message.id if len(message.content) == 1 else f"{message.id}:result{index}"
        said = ERASED if message.erased else result.content
        content = said if isinstance(said, str) else content_of(said, addresses)
        error = {"error": result.error_type or "error"} if result.is_error else {}
        yield {"id": id, "role": "tool", "toolCallId": key, "content": content, **error}


def content_of(blocks: Sequence[Block], addresses: Addresses) -> str | list[Json]:
    parts: list[Json] = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, ImageBlock) and block.data:
            source = {"type": "data", "value": block.data, "mimeType": block.media_type}
            parts.append({"type": "image", "source": source})
        elif isinstance(block, ImageBlock) and block.url:
            parts.append({"type": "image", "source": {"type": "url", "value": block.url}})
        elif isinstance(block, FileBlock):
            parts.append(_file_part(block, addresses.of(block)))
    is_text = all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_text else parts


def _file_part(block: FileBlock, url: str) -> Json:
    """Only a raster image is served in a form that a page can draw."""
    return {
        "type": "image" if essence(block) in RASTER else "document",
        "source": {"type": "url", "value": url, "mimeType": block.media_type},
        "metadata": {"size": block.size} | ({"filename": block.name} if block.name else {}),
    }
