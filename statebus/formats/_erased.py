"""What erasing a message changes in a request.

An erased message becomes a short mark. Signed reasoning may be bound to the text before it, so the
replies that were written with that text lose their signatures. A window says which replies those
are. A bare transcript does not, so there every reply after an erased message loses them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from statebus import Message, TextBlock, ThinkingBlock
from statebus._media import OWN
from statebus._state.hosted import half_of
from statebus.formats._wire import CHAT, GEMINI, RESPONSES, Json, note_of

_MARK = "[This message was erased.]"
_GO_ON = "[Part of this conversation was erased. Continue.]"
#: The fields of a block or a message that hold signatures or encrypted reasoning.
_SIGNATURES = {
    GEMINI: ("thoughtSignature",),
    CHAT: ("reasoning_details", "thinking_blocks", "extra_content", "provider_specific_fields"),
}


def after_erasure(messages: list[Message]) -> list[Message]:
    """Return one message for each given, with marks for what is erased and nothing bound to it."""
    if not any(OWN in message.extra for message in messages):
        return messages
    erased = [place for place, message in enumerate(messages) if message.erased]
    lone = _lone_halves(messages, erased) if erased else set()
    result = []
    for place, message in enumerate(messages):
        kept = [block for n, block in enumerate(message.content) if (place, n) not in lone]
        if len(kept) < len(message.content):
            message = message.replace(content=kept)
        is_later = erased and place > erased[0] and message.role == "assistant"
        if message.erased:
            message = _marked(message)
        elif is_later or note_of(message, OWN).get("unsigned"):
            message = _unsigned(message)
        result.append(message)
    return result


def loop_ending(messages: Sequence[Message]) -> list[Message]:
    """Return a user message that ends an unfinished tool loop, if erasure took its thinking.

    A provider refuses to continue a loop whose thinking is missing.
    """
    if not (messages and messages[-1].tool_results and any(m.erased for m in messages)):
        return []
    start = next(place for place, message in enumerate(messages) if message.erased)
    for message in reversed(messages[start:]):
        if message.role == "user" and not message.tool_results:
            break
        if message.role == "assistant" and (message.erased or _unsigned(message) != message):
            return [Message.user(_GO_ON)]
    return []


def _marked(message: Message) -> Message:
    results = [result.replace(content=_MARK) for result in message.tool_results]
    return message.replace(content=results or [_MARK, *message.content], extra=None)


def _unsigned(message: Message) -> Message:
    blocks = []
    for block in message.content:
        is_signed = isinstance(block, ThinkingBlock) and block.signature
        if not is_signed and block.type != "redacted_thinking":
            extra = _without_signatures(block.extra)
            blocks.append(block if extra == block.extra else block.replace(extra=extra))
    blocks = [block for block in blocks if not isinstance(block, TextBlock) or block.text]
    return message.replace(content=blocks, extra=_without_signatures(message.extra))


def _without_signatures(extra: Mapping[str, Any]) -> Json:
    kept = dict(extra)
    for format, names in _SIGNATURES.items():
        note = extra.get(format)
        if isinstance(note, dict) and isinstance(fields := note.get("fields"), dict):
            kept[format] = {**note, "fields": {k: v for k, v in fields.items() if k not in names}}
    return kept


def _lone_halves(messages: Sequence[Message], erased: Sequence[int]) -> set[tuple[int, int]]:
    """Find the calls and results of providers' own tools whose other half may have been erased."""
    calls: dict[str, list[tuple[int, int]]] = {}
    lone = set()
    for place, message in enumerate(messages):
        for number, block in enumerate(message.content):
            if not (half := half_of(block)) or note_of(block, RESPONSES).get("unfit"):
                continue
            id, is_result, _ = half
            if not is_result:
                calls.setdefault(id, []).append((place, number))
            elif calls.get(id):
                calls[id].pop()
            elif place > erased[0]:
                lone.add((place, number))
    return lone | {call for found in calls.values() for call in found if call[0] < erased[-1]}
