"""The draft of a reply that is streaming, and the message that it becomes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Unpack

from statebus._model.blocks import Block, TextBlock, ThinkingBlock, ToolResultBlock, ToolUseBlock
from statebus._model.building import setter
from statebus._model.json import dump_tagged
from statebus._model.message import Message, Options
from statebus._model.records import MAX_RECORD
from statebus._model.values import MAX_SIZE, clean_text
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Draft, Root, Turns
from statebus.errors import InvalidValueError, RefusedError
from statebus.events import MessageAdded, ReplyDelta, ReplyDropped, ReplyStarted, UsageReported

#: The bytes that a reply's blocks may take. The rest of a record is left for its other fields.
MAX_REPLY = MAX_RECORD - 8 * 2**20
#: Each kind of piece is added to the field of that name, in a block of this class.
_EXTENDED_BY: dict[str, type] = {
    "text": TextBlock,
    "thinking": ThinkingBlock,
    "arguments": ToolUseBlock,
}


def apply_started(root: Root, event: ReplyStarted) -> None:
    began = event.seq if event.basis is None else event.basis + 1
    root.draft = Draft(event.reply_id, event.source, event.at, began)
    active, since, cancelling, _, outcome, error, used = root.turns
    root.turns = Turns(active, since, cancelling, event.iteration, outcome, error, used)


def apply_dropped(root: Root, event: ReplyDropped) -> None:
    root.draft = None


def apply_delta(root: Root, event: ReplyDelta) -> None:
    draft, index = root.draft, event.index
    if draft is None or draft.id != event.reply_id:
        raise InvalidValueError(f"reply {event.reply_id!r} is not streaming")
    if event.kind == "usage":
        root.draft = draft._replace(usage=event.usage)
        return
    id, source, at, seq, blocks, unfinished, usage = draft
    block = event.block
    if block is None:
        block = extended(blocks[index] if index != len(blocks) else None, event.kind, event.text)
    else:
        unfinished = unfinished | {index} if event.kind == "call" else unfinished - {index}
    blocks = (*blocks[:index], block, *blocks[index + 1 :])
    root.draft = tuple.__new__(Draft, (id, source, at, seq, blocks, unfinished, usage))


def check_delta(root: Root, event: ReplyDelta) -> None:
    if isinstance(event.block, ToolResultBlock):
        raise ValueError("a reply cannot hold a tool result")


def extended(block: Block | None, kind: str, text: str) -> Block:
    """Return ``block`` with a piece appended, or a new block that holds the piece."""
    text, cls = clean_text(text, kind), _EXTENDED_BY.get(kind)
    if block is None and cls in (TextBlock, ThinkingBlock):
        return TextBlock(text) if cls is TextBlock else ThinkingBlock(text)
    if cls is type(block):
        whole = (getattr(block, kind) or "") + text
        # Only the piece is new, so the whole need not be checked again until it is too long.
        longer: Block = setter(cls, kind)(
            block, whole if len(whole) <= MAX_SIZE else clean_text(whole, kind)
        )
        return longer
    what = f"a {block.type} block" if block else "a call that was not started"
    raise InvalidValueError(f"cannot add {kind} to {what}")


class Ending(NamedTuple):
    """What a draft became. After a ``refusal`` the message has no content."""

    message: Message
    refusal: RefusedError | None

    @property
    def is_stored(self) -> bool:
        return not is_empty(self.message.content)


def close_reply(state: Writer, *, cut_short: bool, **options: Unpack[Options]) -> Ending:
    """Turn the draft into a message, which is stored unless it is empty or a guard refuses it."""
    draft = state._root.draft
    assert draft is not None
    blocks: list[Block] = []
    for index, block in enumerate(draft.blocks):
        if index not in draft.unfinished or not isinstance(block, ToolUseBlock):
            blocks.append(block)
        elif not cut_short:
            blocks.append(block.with_arguments(block.arguments or ""))
    if cut_short:
        blocks = _that_fit(blocks)
    defaults: Options = {"id": draft.id, "source": draft.source, "timestamp": draft.at}
    options = {**defaults, "usage": draft.usage, "interrupted": cut_short, **options}
    return end_draft(state, Message.assistant(blocks, **options))


def end_draft(state: Writer, message: Message) -> Ending:
    """End the draft with a message that has its id."""
    ending = _guard(state, message)
    if ending.is_stored:
        state._emit(MessageAdded, ending.message, state._tokens(ending.message))
        return ending
    state._emit(ReplyDropped, message.id)
    if message.usage is not None:
        state._emit(UsageReported, message.usage)
    return ending


def _guard(state: Writer, message: Message) -> Ending:
    try:
        guarded = message if is_empty(message.content) else state._guarded(message)
        if guarded is not message and sum(map(block_size, guarded.content)) > MAX_REPLY:
            raise RefusedError("a guard made the reply too large to store")
    except RefusedError as refusal:
        return Ending(message.replace(content=()), refusal)
    return Ending(guarded, None)


def block_size(block: Block) -> int:
    return len(dump_tagged(block.to_dict()))


def _that_fit(blocks: list[Block]) -> list[Block]:
    """Release 1.0 let a draft outgrow a record, and a turn must be able to end all the same."""
    sizes = itertools.accumulate(map(block_size, blocks))
    return [block for block, size in zip(blocks, sizes, strict=True) if size <= MAX_REPLY + 2**20]


def is_empty(blocks: Sequence[Block]) -> bool:
    return all(isinstance(block, TextBlock) and not block.text for block in blocks)


class ReplyReader(Reader):
    __slots__ = ()

    @property
    def draft(self) -> Message | None:
        """The reply that is streaming, as far as it is stored."""
        draft = self._root.draft
        if draft is None:
            return None
        return Message.assistant(
            draft.blocks, id=draft.id, source=draft.source, timestamp=draft.at, usage=draft.usage
        )
