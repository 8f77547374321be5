"""The transcript as steps, the units that a window takes whole or not at all.

A step is a user or system message, or an assistant message followed by one result for each of its
calls. Results travel with their call wherever the transcript has them. The few kinds that do not
are in `pairs`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

import attrs

from statebus._model.blocks import (
    Block,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from statebus._model.message import Message, Source
from statebus._state import tools
from statebus._state.base import Reader
from statebus._state.buckets import Entry, ToolCall
from statebus._state.conversation import entry_of, place_of
from statebus._state.hosted import RESPONSES, child, holds_results, user_speaks
from statebus._state.window import files
from statebus._state.window.shorten import shorten

#: The timestamp of messages that only a window has, so that a window depends on no clock.
NO_TIME = datetime.fromtimestamp(0, UTC)
_NO_RESULT = "This call has no result yet."
_UNREADABLE = "This call was not run, since its arguments were cut off or could not be read."
ERASED_MARK = TextBlock("[This message was erased.]")
_REMOVED = "The result of this call was removed."


@attrs.define(eq=False, repr=False)
class Step:
    """``place`` is its first entry's index, and ``offset`` the tokens of the entries before that.

    ``altered`` says that it was shortened. ``settled`` is the seq of its latest entry.
    Unless it ``may_hold_files``, it has neither files nor images.
    """

    entry: Entry
    place: int
    messages: list[Message] = attrs.Factory(list)
    sizes: list[int] = attrs.Factory(list)
    offset: int = 0
    settled: int = 0
    altered: bool = False
    may_hold_files: bool = False

    @property
    def tokens(self) -> int:
        return sum(self.sizes)

    @property
    def opens(self) -> bool:
        return user_speaks(self.messages[0])

    @property
    def answers(self) -> bool:
        """Whether the step begins with results whose calls are in an earlier step."""
        return holds_results(self.messages[0])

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
            message = message.replace(
                content=blocks, extra=None if message.erased else message.extra
            )
            tokens = state._tokens(message)
        self.messages.append(message)
        self.sizes.append(tokens)
        self.settled = max(self.settled, entry.seq)
        self.may_hold_files = self.may_hold_files or files.may_hold_files(blocks)

    @property
    def fixed_weight(self) -> int:
        """The bytes of the files inside a provider's own tool blocks, which no mark can replace."""
        parts = self.parts() if self.may_hold_files else ()
        return sum(files.weight(part) for part in parts if not files.is_file(part))

    def parts(self) -> Iterator[Block]:
        return (part for message in self.messages for part in files.parts_of(message.content))

    def change(self, state: Reader, change: Callable[[Block], Block]) -> None:
        """Pass each part through ``change``, the newest first."""
        for index in reversed(range(len(self.messages))) if self.may_hold_files else ():
            self._put(state, index, files.changed(self.messages[index], change))

    def fit_attachments(self, state: Reader, room: float, for_text: float = math.inf) -> None:
        """Cut or mark attachments until the whole step fits in ``room`` tokens, if that does it."""
        for index, message in enumerate(self.messages) if self.may_hold_files else ():
            if self.tokens > room and message.attachments:
                limit = int(self.sizes[index] + room - self.tokens)
                fitted = files.fit_attachments(message, limit, state._tokens, for_text=for_text)
                self._put(state, index, fitted)

    def _put(self, state: Reader, index: int, message: Message) -> None:
        if message is not self.messages[index]:
            self.messages[index], self.sizes[index] = message, state._tokens(message)
            self.altered = True

    def shorten(self, state: Reader, limit: int, *, text: bool = False) -> None:
        """Bring each message of results, or with ``text`` each message, down to the limit."""
        for index, size in enumerate(self.sizes):
            if size > limit and (index or text or self.answers):
                message = self.messages[index]
                shorter, self.sizes[index] = shorten(message, size, limit, state._tokens, text=text)
                self.messages[index] = shorter
                self.altered |= shorter is not message

    def squeeze(self, state: Reader, room: int, *, text: bool = False) -> None:
        """Shorten as little as makes the whole step fit in ``room`` tokens, if anything does."""
        start = 0 if text or self.answers else 1
        left = room - sum(self.sizes[:start])
        sizes = sorted(self.sizes[start:])
        for done, size in enumerate(sizes):
            if size > (share := left // (len(sizes) - done)):
                self.shorten(state, share, text=text)
                break
            left -= size
        if self.tokens > room:  # Some could not get down to their share.
            self.shorten(state, 0, text=text)

    def leave_out(self, block: Block) -> None:
        """Remove a block of the first message, and any thinking that would then end it."""
        blocks = [other for other in self.messages[0].content if other is not block]
        while blocks and is_signed(blocks[-1]):
            blocks.pop()
        self.messages[0], self.altered = self.messages[0].replace(content=blocks), True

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
        elif isinstance(block, ToolUseBlock) and block.input_error:
            block = block.replace(arguments=None)  # Some servers refuse a history that has them.
        if not _is_blank(block):
            kept.append(block)
    return kept


def _is_blank(block: Block) -> bool:
    if isinstance(block, TextBlock):
        return not block.text.strip()
    if isinstance(block, ThinkingBlock):
        return block.stranded or not (block.signature or block.thinking.strip())
    if isinstance(block, OpaqueBlock):
        return block.type == "discarded_call" or bool(child(block.extra, RESPONSES).get("unfit"))
    return False


def step_at(state: Reader, place: int) -> Step | None:
    """Return the step that begins at this entry, if it has anything to send."""
    entry = state._root.conversation.entries.rows.at(place)
    blocks: Sequence[Block] = entry.message.content
    if entry.message.erased and not entry.answers:
        blocks = (ERASED_MARK, *blocks)
    if entry.answers:
        own = [block for block in blocks if type(block) is not ToolResultBlock]
        blocks = _later_results(state, entry) + own
    if not (blocks := not_blank(blocks)):
        return None
    step = Step(entry, place)
    step.add(state, entry, blocks)
    if entry.message.role == "assistant" and (calls := entry.message.tool_calls):
        _add_results(state, step, calls)
    return step


def _later_results(state: Reader, entry: Entry) -> list[Block]:
    """Return the results in an entry that are not the first for their call."""
    rows = map(state._root.tools.calls.get, entry.answers)
    pairs = zip(rows, _results_of(entry.message), strict=True)
    return [result for row, result in pairs if row and row[1].result_message_id != entry.id]


def _add_results(state: Reader, step: Step, calls: Sequence[ToolUseBlock]) -> None:
    root = state._root
    records = [tools.find(root, call.key) for call in calls]
    # Where ids repeat within a message, only their order pairs results with calls.
    in_order = len({record.call.id for record in records}) < len(records)
    if not in_order:
        holders = {record.result_message_id for record in records if record.result_message_id}
        for entry in sorted((entry_of(root, id) for id in holders), key=lambda entry: entry.seq):
            keys = {record.call.key for record in records if record.result_message_id == entry.id}
            step.add(state, entry, _results_in(entry, keys))
    for record in records:
        if record.result is None or record.result_message_id is None:
            stand_in = Message.tool_result(
                record.call,
                _why_no_result(record),
                is_error=True,
                error_type="no_result",
                id=derived_id(record.call.key, "open"),
                timestamp=NO_TIME,
            )
            step.messages.append(stand_in)
            step.sizes.append(state._tokens(stand_in))
        elif in_order:
            entry = entry_of(root, record.result_message_id)
            step.add(state, entry, _results_in(entry, {record.call.key}))


def _why_no_result(record: ToolCall) -> str:
    if record.result:
        return _REMOVED
    return _UNREADABLE if record.call.input_error else _NO_RESULT


def _results_of(message: Message) -> list[ToolResultBlock]:
    if message.erased:
        return [result.replace(content=ERASED_MARK.text) for result in message.tool_results]
    return message.tool_results


def _results_in(entry: Entry, keys: set[str]) -> list[Block]:
    pairs = zip(entry.answers, _results_of(entry.message), strict=True)
    return not_blank([result for key, result in pairs if key in keys])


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
