"""A summary that needs no model: the start of each message, the earliest and the latest kept."""

from collections.abc import Iterable, Iterator

from statebus import Message, TextBlock, ToolResultBlock, ToolUseBlock
from statebus.values import dump_json

_HEADING = "Excerpts from the conversation so far:"
_GAP = "[...]"


def excerpts(messages: list[Message], size: int) -> str:
    """Return at most about ``size`` bytes. A summary that opens ``messages`` is carried on."""
    width = min(size // 4, 400)
    lines = [line for message in messages for line in _lines(message, width)]
    # The opening usually holds the task, and the end what is being done about it.
    first = _fitting(lines, size // 3)
    last = _fitting(reversed(lines[len(first) :]), size - size // 3)[::-1]
    gap = [_GAP] if len(first) + len(last) < len(lines) else []
    kept = [*first, *gap, *last]
    once = [line for i, line in enumerate(kept) if line != _GAP or kept[i - 1 : i] != [_GAP]]
    return "\n".join([_HEADING, *once])


def _lines(message: Message, width: int) -> Iterator[str]:
    for index, block in enumerate(message.content):
        if isinstance(block, TextBlock) and message.source.kind == "summary" and not index:
            earlier = block.text.removeprefix(_HEADING).splitlines()
            # A model's summary may be one long line, and is worth more than an excerpt.
            yield from (_cut(line, width * 2) for line in earlier if line.strip())
        elif isinstance(block, TextBlock):
            yield _cut(f"{message.role}: {block.text}", width)
        elif isinstance(block, ToolUseBlock):
            yield _cut(f"call: {block.name} {dump_json(block.input)}", width)
        elif isinstance(block, ToolResultBlock):
            yield _cut(f"{'error' if block.is_error else 'result'}: {block.text}", width)
    for file in message.attachments:
        yield _cut(f"file: {file.name or file.media_type}", width)


def _cut(text: str, width: int) -> str:
    raw = " ".join(text.split()).encode()
    return raw.decode() if len(raw) <= width else raw[: width - 3].decode(errors="ignore") + "..."


def _fitting(lines: Iterable[str], room: int) -> list[str]:
    taken: list[str] = []
    for line in lines:
        room -= len(line.encode()) + 1
        if room < 0 and taken:
            break
        taken.append(line)
    return taken
