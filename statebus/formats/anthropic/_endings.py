"""What a stop reason, or a fallback to another model, leaves of a response."""

from collections.abc import Sequence

from statebus import Block, Message, TextBlock, ToolUseBlock
from statebus.formats._calls import cut_off, discarded

#: The response was stopped wherever it had got to.
CUT = ("max_tokens", "model_context_window_exceeded", "server_timeout")
#: The provider says to discard the response, and to run none of its calls.
VOID = ("refusal", "schema_enforcement_failed")
_DECLINED = ("thinking", "redacted_thinking", "connector_text", "tool_use")


def last_fallback(blocks: Sequence[Block]) -> int:
    """Return the index of the block at which the serving model took over, or 0."""
    last = 0
    for index, block in enumerate(blocks):
        if block.type == "fallback":
            last = index
    return last


def with_calls_settled(message: Message, answered: set[str]) -> Message:
    """Do to a response that was read whole what `record` does to a streamed one."""
    blocks, reason = list(message.content), message.stop_reason
    boundary = last_fallback(blocks)
    for index, block in enumerate(blocks):
        if not isinstance(block, ToolUseBlock) or block.id in answered:
            continue
        if reason in VOID or index < boundary:
            blocks[index] = discarded(block, "fallback" if index < boundary else str(reason))
        elif reason in CUT and index == len(blocks) - 1:
            blocks[index] = cut_off(block)
    return message if tuple(blocks) == message.content else message.replace(content=blocks)


def sendable(message: Message, blocks: Sequence[Block]) -> Sequence[Block]:
    """Leave out the private blocks of a model that declined, and what a cut reply only began."""
    is_cut = message.interrupted or message.stop_reason in CUT or message.stop_reason in VOID
    boundary = last_fallback(blocks)
    if not (is_cut or boundary):
        return blocks
    answered = [block.extra.get("tool_use_id") for block in blocks]
    kept = []
    for index, block in enumerate(blocks):
        is_open = block.type.endswith("_tool_use") and block.extra.get("id") not in answered
        declined = index < boundary and (is_open or block.type in _DECLINED)
        if not (declined or (is_cut and is_open)):
            kept.append(block)
    while is_cut and kept and _cannot_end_a_reply(kept[-1]):
        kept.pop()
    return kept


def _cannot_end_a_reply(block: Block) -> bool:
    is_blank = isinstance(block, TextBlock) and not block.text.strip()
    return is_blank or block.type in ("thinking", "redacted_thinking")
