"""A reply as the events that make it grow in a client.

The official client is strict: a part is started before it grows, and is ended before the run is or
a snapshot takes it away. A call whose arguments come in pieces may yet be changed by a guard, or be
dropped with a reply that is cut short. A snapshot then puts the client right.
"""

from collections.abc import Iterator

from statebus import Message, ToolUseBlock
from statebus.web._agui._transcript import Call, Transcript, stored_calls
from statebus.web._show import Json


class GrowingReply:
    """What a client has of the reply that is streaming."""

    def __init__(self, transcript: Transcript) -> None:
        self.has_reasoned = False
        self._transcript = transcript
        self._reply_id: str | None = None
        #: The text that was sent of each part, and the prefix of the part that is started.
        self._sent: dict[str, str] = {}
        self._open_texts: dict[str, str] = {}
        #: The calls that were sent, by their number in the reply, and the ids of the started ones.
        self._calls: dict[int, Call] = {}
        self._open_calls: list[str] = []

    def continues(self, reply: Message) -> bool:
        """Whether the reply begins with what the client has of it."""
        texts = self._transcript.texts(reply)
        if not all(part.text.startswith(self._sent.get(part.id, "")) for part in texts):
            return False
        return not self._calls or len(self._kept_calls(reply)) == len(self._calls)

    def grow(self, reply: Message) -> Iterator[Json]:
        """Send what is new in a reply that `continues`."""
        self._reply_id = reply.id
        yield from self._grow_texts(reply)
        for number, call in self._streaming(reply, self._calls).items():
            sent = self._calls[number].arguments if number in self._calls else ""
            if call.arguments != sent:
                self._calls[number] = call
                yield from self._arguments(call, call.arguments[len(sent) :], reply.id)

    def finish(self, reply: Message) -> Iterator[Json]:
        """Send the rest of a stored reply that `continues`, and the calls that came whole."""
        yield from self.grow(reply) if self._calls else self._grow_texts(reply)
        yield from self.end()
        for number, call in enumerate(stored_calls(reply)):
            if number not in self._calls:
                yield from self._arguments(call, call.arguments, reply.id)
                yield from self.end()
        self._sent, self._calls = {}, {}

    def has_calls_of(self, reply: Message) -> bool:
        """Whether `finish` would leave the client with the stored calls, in their order."""
        calls = reply.tool_calls
        return sorted(self._calls) == list(range(len(self._calls))) and all(
            call.key == sent.id and call.with_arguments(call.arguments or "").input == call.input
            for call, (_, sent) in zip(calls, sorted(self._calls.items()), strict=False)
        )

    def restart(self, draft: Message | None) -> Iterator[Json]:
        """Get ready for a snapshot, which gives the client all of the draft and its `calls`."""
        yield from self._end_texts()
        kept = self._kept_calls(draft) if draft else {}
        ids = [call.id for call in kept.values()]
        yield from self._end_calls([id for id in self._open_calls if id not in ids])
        self._reply_id = draft.id if draft else None
        self._calls = self._streaming(draft, kept) if draft else {}
        self._sent = {part.id: part.text for part in self._transcript.texts(draft)} if draft else {}

    @property
    def calls(self) -> list[Call]:
        return list(self._calls.values())

    def end(self) -> Iterator[Json]:
        yield from self._end_texts()
        yield from self._end_calls(list(self._open_calls))

    def _kept_calls(self, reply: Message) -> dict[int, Call]:
        calls = reply.tool_calls if reply.id == self._reply_id else []
        return {
            number: sent
            for number, sent in self._calls.items()
            if number < len(calls)
            and calls[number].name == sent.name
            and (calls[number].arguments or "").startswith(sent.arguments)
        }

    def _streaming(self, reply: Message, begun: dict[int, Call]) -> dict[int, Call]:
        return {
            number: Call(begun[number].id if number in begun else call.key, call.name, text)
            for number, call in enumerate(reply.tool_calls)
            if (text := call.arguments) and (number in begun or _is_unread(call))
        }

    def _grow_texts(self, reply: Message) -> Iterator[Json]:
        for id, prefix, role, text in self._transcript.texts(reply):
            sent = self._sent.get(id, "")
            if text == sent:
                continue
            if id not in self._open_texts:
                yield from self._end_texts()
                self._open_texts[id] = prefix
                if prefix == "REASONING":
                    self.has_reasoned = True
                    yield {"type": "REASONING_START", "messageId": id}
                yield {"type": f"{prefix}_MESSAGE_START", "messageId": id, "role": role}
            self._sent[id] = text
            yield {"type": f"{prefix}_MESSAGE_CONTENT", "messageId": id, "delta": text[len(sent) :]}

    def _arguments(self, call: Call, piece: str, reply_id: str) -> Iterator[Json]:
        if call.id not in self._open_calls:
            yield from self._end_texts()
            self._open_calls.append(call.id)
            about = {"toolCallName": call.name, "parentMessageId": reply_id}
            yield {"type": "TOOL_CALL_START", "toolCallId": call.id, **about}
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": call.id, "delta": piece}

    def _end_texts(self) -> Iterator[Json]:
        while self._open_texts:
            id, prefix = self._open_texts.popitem()
            yield {"type": f"{prefix}_MESSAGE_END", "messageId": id}
            if prefix == "REASONING":
                yield {"type": "REASONING_END", "messageId": id}

    def _end_calls(self, ids: list[str]) -> Iterator[Json]:
        for id in ids:
            self._open_calls.remove(id)
            yield {"type": "TOOL_CALL_END", "toolCallId": id}


def _is_unread(call: ToolUseBlock) -> bool:
    """A call's arguments are read into its input once they are whole."""
    return not call.input and call.input_error is None
