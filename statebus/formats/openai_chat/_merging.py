"""One rule for putting together any field that a stream sends in pieces.

Text is joined, an object is merged field by field, and null adds nothing. A list gains items,
except that an item can continue an earlier one. Any other value replaces the one before it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from statebus.formats._wire import Json

#: Prose, in which a piece may equal the one before it. Any other text that is the same in every
#: delta is a label that the server repeats.
_PROSE = (
    *("text", "thinking", "summary", "content", "transcript", "data", "arguments"),
    *("reasoning", "reasoning_content", "refusal"),
)
#: A list item that has one of these arrives whole, even if the next has the same index.
_WHOLE = ("data", "image_url", "url_citation", "url")


def merged(deltas: Sequence[Mapping[str, Any]]) -> Json:
    pieces: dict[str, list[Any]] = {}
    for delta in deltas:
        for key, value in delta.items():
            if value is not None:
                pieces.setdefault(key, []).append(value)
    return {key: _merged_field(key, values) for key, values in pieces.items()}


def _merged_field(key: str, pieces: list[Any]) -> Any:
    pieces = [piece for piece in pieces if piece not in ("", [], {})] or pieces[-1:]
    if all(isinstance(piece, str) for piece in pieces):
        return pieces[0] if key not in _PROSE and len(set(pieces)) == 1 else "".join(pieces)
    if all(isinstance(piece, Mapping) for piece in pieces):
        return merged(pieces)
    if not any(isinstance(piece, str | Mapping | list) for piece in pieces):
        return pieces[-1]
    # Lists, or pieces of several types, which only a list can hold without loss.
    return _merged_items([i for p in pieces for i in (p if isinstance(p, list) else [p])])


def _merged_items(items: list[Any]) -> list[Any]:
    groups: list[Any] = []
    latest: dict[str, _Item] = {}
    for piece in items:
        if not isinstance(piece, Mapping):
            groups.append(piece)
            continue
        place = repr(piece.get("index"))
        if place not in latest or not latest[place].goes_on_with(piece):
            latest[place] = _Item()
            groups.append(latest[place])
        latest[place].add(piece)
    return [group.value() if isinstance(group, _Item) else group for group in groups]


class _Item:
    """An object in a list, and the pieces that continue it."""

    def __init__(self) -> None:
        self.pieces: list[Mapping[str, Any]] = []
        self.seen: Json = {}

    def goes_on_with(self, piece: Mapping[str, Any]) -> bool:
        seen = self.seen
        if any(piece.get(k) and seen.get(k, piece[k]) != piece[k] for k in ("type", "id")):
            return False
        if any(piece.get(key) and key in seen for key in _WHOLE):
            return False
        if "signature" in seen and any(map(piece.get, _PROSE)):
            return False
        # With no index, only the pieces of a thought belong together.
        return piece.get("index") is not None or (
            _is_thought(piece) and _is_thought(self.pieces[0])
        )

    def add(self, piece: Mapping[str, Any]) -> None:
        if piece.get("signature"):
            # Some servers send the whole text again with its signature.
            so_far = merged(self.pieces)
            piece = {k: v for k, v in piece.items() if k not in _PROSE or v != so_far.get(k)}
        self.pieces.append(piece)
        self.seen |= {key: value for key, value in piece.items() if value}

    def value(self) -> Json:
        return dict(self.pieces[0]) if len(self.pieces) == 1 else merged(self.pieces)


def _is_thought(piece: Mapping[str, Any]) -> bool:
    is_reasoning = str(piece.get("type")).startswith(("reasoning", "thinking"))
    return is_reasoning or "thinking" in piece or "signature" in piece
