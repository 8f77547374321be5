"""Finding the attachments that events refer to."""

from collections.abc import Callable, Iterable
from typing import Any

from statebus._model.blocks import Block, FileBlock, files_among
from statebus.events import (
    Compacted,
    Event,
    LateToolResult,
    MessageAdded,
    MessageQueued,
    MessageReplaced,
    ReplyDelta,
)

_BLOCKS: dict[type[Event], Callable[[Any], Iterable[Block]]] = {
    MessageAdded: lambda event: event.message.content,
    MessageQueued: lambda event: event.message.content,
    MessageReplaced: lambda event: event.message.content,
    ReplyDelta: lambda event: () if event.block is None else (event.block,),
    LateToolResult: lambda event: (event.result,),
    Compacted: lambda event: event.summary.content,
}


def files_of(event: Event) -> list[FileBlock]:
    blocks_of = _BLOCKS.get(type(event))
    return files_among(blocks_of(event)) if blocks_of else []
