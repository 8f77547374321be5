"""The transcript as steps, the units that a window takes whole or not at all.

A step is a user or system message, or an assistant message followed by one result for each of its
calls. Results travel with their call wherever the transcript has them.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import attrs

from statebus._model.blocks import Block, TextBlock, ThinkingBlock, ToolResultBlock
from statebus._model.message import Message, Source
from statebus._state import tools
from statebus._state.base import Reader
from statebus._state.buckets import Entry
from statebus._state.conversation import entry_of, place_of
from statebus._state.window.shorten import shorten

#: The timestamp of messages that only a window has, so that a window depends on no clock.
NO_TIME = datetime.fromtimestamp(0, UTC)
_NO_RESULT = "This call has no result yet."
_REMOVED = "The result of this call was removed."


@attrs.define(eq=False, repr=False)
class Step:
    """``place`` is its first entry's index, and ``offset`` the tokens of the entries before that.

    ``altered`` says that it was shortened. ``settled`` is the seq of its latest entry.
    """

    entry: Entry
    place: int
    messages: list[Message] = attrs.Factory(list)
    sizes: list[int] = attrs.Factory(list)
    offset: int = 0
    settled: int = 0
    altered: bool = False

    @property
    def tokens(self) -> int:
        return sum(self.sizes)

    @property
    def opens(self) -> bool:
        return self.entry.message.role == "user"

    @property
    def has_calls(self) -> bool:
        return len(self.messages) > 1

    @property
    def is_signed(self) -> bool:
        return any(map(is_signed, self.messages[0].content))

    def add(self, state: Reader, entry: Entry, blocks: Sequence[Block]) -> None:
        """Add the part of an entry that holds these blocks."""
        message, tokens = entry.message, entry.tokens
        if tuple(blocks) != message.content:
            message = message.replace(content=blocks)
            tokens = state._tokens(message)
        self.messages.append(message)
        self.sizes.append(tokens)
        self.settled = max(self.settled, entry.seq)

    def shorten(self, state: Reader, limit: int, *, text: bool = False) -> None:
        """Bring each message of results, or with ``text`` each message, down to the limit."""
        for index in range(0 if text else 1, len(self.messages)):
            message, size = self.messages[index], self.sizes[index]
            if size > limit:
                shorter, self.sizes[index] = shorten(message, size, limit, state._tokens, text=text)
                self.messages[index] = shorter
                self.altered |= shorter is not message

    def squeeze(self, state: Reader, room: int, *, text: bool = False) -> None:
        """Shorten as little as makes the whole step fit in ``room`` tokens, if anything does."""
        start = 0 if text else 1
        left = room - sum(self.sizes[:start])
        sizes = sorted(self.sizes[start:])
        for done, size in enumerate(sizes):
            if size > (share := left // (len(sizes) - done)):
                self.shorten(state, share, text=text)
                break
            left -= size
        if self.tokens > room:  # Some could not get down to their share.
            self.shorten(state, 0, text=text)

    def merge_results(self, state: Reader) -> None:
        if len(self.messages) > 2:
            blocks = [block for message in self.messages[1:] for block in message.content]
            merged = self.messages[1].replace(content=blocks)
            self.messages[1:], self.sizes[1:] = [merged], [state._tokens(merged)]


def is_signed(block: Block) -> bool:
    if isinstance(block, ThinkingBlock):
        return bool(block.signature)
    return block.type == "redacted_thinking"


def not_blank(blocks: Sequence[Block]) -> list[Block]:
    kept = []
    for block in blocks:
        if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
            parts = not_blank(block.content)
            block = (
                block if len(parts) == len(block.content) else block.replace(content=parts or "")
            )
        if not _is_blank(block):
            kept.append(block)
    return kept


def _is_blank(block: Block) -> bool:
    if isinstance(block, ThinkingBlock):
        return block.stranded or not (block.signature or block.thinking.strip())
    return isinstance(block, TextBlock) and not block.text.strip()


def step_at(state: Reader, place: int) -> Step | None:
    """Return the step that begins at this entry, if it has anything to send."""
    entry = state._root.conversation.entries.rows.at(place)
    own = [block for block in entry.message.content if type(block) is not ToolResultBlock]
    if not (blocks := not_blank(own)):
        return None
    step = Step(entry, place)
    step.add(state, entry, blocks)
    if entry.message.role == "assistant":
        _add_results(state, step)
    return step


def _add_results(state: Reader, step: Step) -> None:
    root = state._root
    records = [tools.find(root, call.key) for call in step.entry.message.tool_calls]
    # Where ids repeat within a message, only their order pairs results with calls.
    in_order = len({record.call.id for record in records}) < len(records)
    if not in_order:
        keys = {record.call.key for record in records}
        holders = {record.result_message_id for record in records if record.result_message_id}
        for entry in sorted((entry_of(root, id) for id in holders), key=lambda entry: entry.seq):
            pairs = zip(entry.answers, entry.message.tool_results, strict=True)
            step.add(state, entry, not_blank([result for key, result in pairs if key in keys]))
    for record in records:
        if record.result is None or record.result_message_id is None:
            stand_in = Message.tool_result(
                record.call,
                _NO_RESULT if record.result is None else _REMOVED,
                is_error=True,
                error_type="no_result",
                id=derived_id(record.call.key, "open"),
                timestamp=NO_TIME,
            )
            step.messages.append(stand_in)
            step.sizes.append(state._tokens(stand_in))
        elif in_order:
            step.add(state, entry_of(root, record.result_message_id), not_blank([record.result]))


def newest_first(state: Reader, floor: int, summarised_at: int) -> Iterator[Step]:
    """Yield the steps whose entries come after seq ``floor``.

    A message that arrived while a reply was streaming is newer than that reply, which never saw it.
    An older call comes back if its result arrived after ``summarised_at``, the summary's seq.
    """
    root = state._root
    rows, total = root.conversation.entries.rows, root.conversation.tokens
    revived: set[str] = set()
    reply: Step | None = None
    for place in reversed(range(rows.size)):
        entry = rows.at(place)
        if reply is not None and entry.seq < reply.entry.began:
            yield reply
            reply = None
        if entry.seq <= floor:
            break
        total -= entry.tokens
        for key in entry.answers if entry.seq > summarised_at > 0 else ():
            row = root.tools.calls.get(key)
            if row and (id := row[1].message_id) not in revived and entry_of(root, id).seq <= floor:
                revived.add(id)
                if step := step_at(state, place_of(root, id)):
                    step.offset = total
                    yield step
        if step := step_at(state, place):
            step.offset = total
            if entry.began < entry.seq and reply is None:
                reply = step
            else:
                yield step
    if reply is not None:
        yield reply


def lone_step(message: Message, tokens: int) -> Step:
    """A step for a message that is not in the transcript."""
    return Step(Entry(message.id, message, tokens, 0, 0, ()), -1, [message], [tokens])


def stand_in_opener(state: Reader) -> Step:
    """Something to come first when a window would otherwise not start with a user message."""
    text = "[The conversation continues.]"
    message = Message.user(text, id="window~start", source=Source("system"), timestamp=NO_TIME)
    return lone_step(message, state._tokens(message))


def derived_id(id: str, suffix: object) -> str:
    return f"{id[-230:]}~{suffix}"


def joined(messages: Sequence[Message]) -> list[Message]:
    """Put the parts of a message together where they meet, and tell the others apart."""
    window: list[Message] = []
    seen: set[str] = set()
    for message in messages:
        if window and window[-1].id == message.id:
            window[-1] = message.replace(content=window[-1].content + message.content)
        elif message.id in seen:
            window.append(message.replace(id=derived_id(message.id, len(window))))
        else:
            window.append(message)
        seen.add(message.id)
    return window
