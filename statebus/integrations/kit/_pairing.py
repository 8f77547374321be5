"""A transcript in the order that a model needs."""

from collections.abc import Iterable

from statebus import Message
from statebus.formats._erased import after_erasure
from statebus.formats._pairs import IdRules, arrange

_ANY_ID = IdRules("", limit=2**31, repeats_across_messages=True)


def arrange_for_model(messages: Iterable[Message]) -> list[Message]:
    """Mark what was erased, and put each result just after its call, in a message of its own.

    Messages keep their ids, so the parts of one that is split share an id. A call with no result
    stays open, and a result with no call stays where it is.
    """
    result = []
    for piece in arrange(after_erasure(list(messages)), _ANY_ID, gather=True):
        content = (piece.result,) if piece.result else tuple(piece.blocks)
        is_whole = content == piece.message.content
        result.append(piece.message if is_whole else piece.message.replace(content=content))
    return result
