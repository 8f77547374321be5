"""The draft of a reply that is streaming, and the message that it becomes."""

from collections.abc import Sequence
from typing import Unpack

from statebus._model.blocks import Block, TextBlock, ThinkingBlock, ToolUseBlock
from statebus._model.message import Message, Options
from statebus._state.base import Reader, Writer, applies
from statebus._state.buckets import Draft, Root
from statebus.errors import InvalidValueError
from statebus.events import MessageAdded, ReplyDelta, ReplyDropped, ReplyStarted, UsageReported


@applies(ReplyStarted)
def _started(root: Root, event: ReplyStarted) -> None:
    began = event.seq if event.basis is None else event.basis + 1
    root.draft = Draft(event.reply_id, event.source, event.at, began)
    root.turns = root.turns._replace(iteration=event.iteration)


@applies(ReplyDropped)
def _dropped(root: Root, event: ReplyDropped) -> None:
    root.draft = None


@applies(ReplyDelta)
def _grew(root: Root, event: ReplyDelta) -> None:
    draft, index = root.draft, event.index
    if draft is None or draft.id != event.reply_id:
        raise InvalidValueError(f"reply {event.reply_id!r} is not streaming")
    if event.kind == "usage":
        root.draft = draft._replace(usage=event.usage)
        return
    old = draft.blocks[index] if index != len(draft.blocks) else None
    block = event.block or extended(old, event.kind, event.text)
    unfinished = draft.unfinished
    if event.block is not None:
        unfinished = unfinished | {index} if event.kind == "call" else unfinished - {index}
    blocks = (*draft.blocks[:index], block, *draft.blocks[index + 1 :])
    root.draft = draft._replace(blocks=blocks, unfinished=unfinished)


def extended(block: Block | None, kind: str, text: str) -> Block:
    """Return ``block`` with a piece appended, or a new block that holds the piece."""
    if kind == "text" and (block is None or isinstance(block, TextBlock)):
        return TextBlock(block.text + text, extra=block.extra) if block else TextBlock(text)
    if kind == "thinking" and (block is None or isinstance(block, ThinkingBlock)):
        return block.replace(thinking=block.thinking + text) if block else ThinkingBlock(text)
    if kind == "arguments" and isinstance(block, ToolUseBlock):
        return block.replace(arguments=(block.arguments or "") + text)
    what = f"a {block.type} block" if block else "a call that was not started"
    raise InvalidValueError(f"cannot add {kind} to {what}")


def close_reply(state: Writer, *, cut_short: bool, **options: Unpack[Options]) -> Message:
    """Turn the draft into a message, which is stored unless it is empty."""
    draft = state._root.draft
    assert draft is not None
    blocks: list[Block] = []
    for index, block in enumerate(draft.blocks):
        if index not in draft.unfinished or not isinstance(block, ToolUseBlock):
            blocks.append(block)
        elif not cut_short:
            blocks.append(block.with_arguments(block.arguments or ""))
    defaults: Options = {"id": draft.id, "source": draft.source, "timestamp": draft.at}
    options = {**defaults, "usage": draft.usage, "interrupted": cut_short, **options}
    message = Message.assistant(blocks, **options)
    if not _is_empty(blocks):
        state._emit(MessageAdded, message, state._tokens(message))
        return message
    state._emit(ReplyDropped, draft.id)
    if draft.usage is not None:
        state._emit(UsageReported, draft.usage)
    return message


def _is_empty(blocks: Sequence[Block]) -> bool:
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
