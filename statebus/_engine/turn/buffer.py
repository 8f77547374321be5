"""A reply as its writer has it: the blocks so far, and the deltas that are not stored yet."""

from collections.abc import Hashable

import attrs

from statebus._model.blocks import (
    MAX_BLOCKS,
    Block,
    ToolResultBlock,
    ToolUseBlock,
    as_blocks,
    with_key,
)
from statebus._model.json import text_size
from statebus._model.usage import Usage
from statebus._model.values import MAX_SIZE, clean_text, wrong_type
from statebus._state.reply import MAX_REPLY, block_size, extended
from statebus.errors import InvalidValueError

_BLOCK_TYPE = {"text": "text", "thinking": "thinking", "arguments": "tool_use"}


@attrs.define(eq=False, repr=False)
class Delta:
    """The fields of a `ReplyDelta`. Pieces that wait together are merged into one."""

    index: int
    kind: str
    texts: list[str] = attrs.Factory(list)
    block: Block | None = None
    usage: Usage | None = None


@attrs.define(eq=False, repr=False)
class _Part:
    """One block so far.

    ``half`` is the first half of a surrogate pair, held back until the next piece.
    ``size`` counts the characters of its pieces, and ``stored_size`` its bytes in a record.
    """

    block: Block
    kind: str = "text"
    texts: list[str] = attrs.Factory(list)
    half: str = ""
    size: int = 0
    stored_size: int = 0
    unfinished: bool = False

    def whole(self) -> Block:
        if self.texts:
            self.block, self.texts = extended(self.block, self.kind, "".join(self.texts)), []
        return self.block


class ReplyBuffer:
    """Checks what it is given, and keeps the deltas for the next write in ``unstored``.

    Most pieces continue the one before. While they could not pass any limit, they are only
    gathered, and are added as one piece before the buffer is used in any other way.
    """

    def __init__(self) -> None:
        self.unstored: list[Delta] = []
        self._parts: list[_Part] = []
        self._named: dict[Hashable, int] = {}
        self._usage: Usage | None = None
        self._stored_size = 0
        #: The kind and the part of the last piece, those that follow it, and the characters left.
        self._kind = ""
        self._name: Hashable = None
        self._gathered: list[str] = []
        self._room = 0

    def current(self, name: Hashable) -> Block | None:
        self._add_gathered()
        index = len(self._parts) - 1 if name is None else self._named.get(name, -1)
        return self._parts[index].whole() if index >= 0 else None

    def blocks(self) -> list[Block]:
        self._add_gathered()
        return [part.whole() for part in self._parts]

    def append(self, kind: str, piece: object, name: Hashable) -> None:
        goes_on = kind == self._kind and name == self._name
        if goes_on and type(piece) is str and len(piece) < self._room:
            self._gathered.append(piece)
            self._room -= len(piece)
            return
        if not isinstance(piece, str):
            raise wrong_type(kind, "a string", piece)
        self._add_gathered()
        if piece:
            part = self._append(kind, piece, name)
            if self.unstored:
                # A character takes six bytes at most.
                self._room = min(MAX_SIZE - part.size, (MAX_REPLY - self._stored_size) // 6)
                self._kind, self._name = kind, name

    def _add_gathered(self) -> None:
        self._room = 0
        if self._gathered:
            text, self._gathered = "".join(self._gathered), []
            if text:
                self._append(self._kind, text, self._name)

    def _append(self, kind: str, piece: str, name: Hashable) -> _Part:
        _check_length(kind, len(piece))  # First, since measuring takes several times its size.
        stored_size = text_size(piece)
        self._check_room(stored_size)
        index = self._open_call(name) if kind == "arguments" else self._text_part(kind, name)
        part = self._parts[index]
        _check_length(kind, part.size + len(piece))
        part.stored_size += stored_size
        self._stored_size += stored_size
        piece, part.half = part.half + piece, ""
        if "\ud800" <= piece[-1] <= "\udbff":
            piece, part.half = piece[:-1], piece[-1]
        self._extend(index, kind, clean_text(piece, kind))
        return part

    def put(self, block: Block, name: Hashable, *, unfinished: bool = False) -> None:
        if not isinstance(block, Block) or isinstance(block, ToolResultBlock):
            raise wrong_type("block", "a block of an assistant message", block)
        self._add_gathered()
        index = self._named.get(name, -1)
        if index < 0:
            self._check_room(block_size(as_blocks(block)[0]))
            index = self._add(block, name)
        old = self._parts[index].block
        if isinstance(old, ToolUseBlock) and isinstance(block, ToolUseBlock) and old.key:
            block = with_key(block, old.key)  # Viewers know the call by that already.
        self._replace(index, block, unfinished)

    def end_call(self, name: Hashable) -> None:
        self._add_gathered()
        index = self._open_call(name)
        self._release_half(index)
        call = self._parts[index].whole()
        assert isinstance(call, ToolUseBlock)
        self._replace(index, call.with_arguments(call.arguments or ""), False)

    def set_usage(self, usage: Usage) -> None:
        self._add_gathered()
        self._usage = usage
        if self.unstored and self.unstored[-1].kind == "usage":
            self.unstored.pop()
        self.unstored.append(Delta(0, "usage", usage=usage))

    def _open_call(self, name: Hashable) -> int:
        indexes = range(len(self._parts)) if name is None else [self._named.get(name, -1)]
        for index in reversed(indexes):
            if index >= 0 and self._parts[index].unfinished:
                return index
        raise InvalidValueError("the reply has no such unfinished call; use start_call() first")

    def take(self, *, last: bool = False) -> list[Delta]:
        self._add_gathered()
        for index in range(len(self._parts) if last else 0):
            self._release_half(index)
        deltas, self.unstored = self.unstored, []
        return deltas

    def restate(self) -> list[Delta]:
        """Return deltas that make the draft right, however many earlier ones were stored."""
        self.take(last=True)
        deltas = [
            Delta(index, "call" if part.unfinished else "block", block=part.whole())
            for index, part in enumerate(self._parts)
        ]
        return [*deltas, Delta(0, "usage", usage=self._usage)] if self._usage else deltas

    def _replace(self, index: int, block: Block, unfinished: bool) -> None:
        part = _Part(block, stored_size=block_size(block), unfinished=unfinished)
        growth = part.stored_size - self._parts[index].stored_size
        self._check_room(growth)
        self._parts[index] = part
        self._stored_size += growth
        self.unstored.append(Delta(index, "call" if unfinished else "block", block=block))

    def _check_room(self, growth: int) -> None:
        """Refuse now what would make the finished message too large to store."""
        if self._stored_size + growth > MAX_REPLY:
            raise InvalidValueError(f"the reply would pass the limit of {MAX_REPLY // 2**20} MiB")

    def _text_part(self, kind: str, name: Hashable) -> int:
        index = len(self._parts) - 1 if name is None else self._named.get(name, -1)
        if index >= 0 and self._parts[index].block.type == _BLOCK_TYPE[kind]:
            return index
        if index >= 0 and name is not None:
            found = self._parts[index].block.type
            raise InvalidValueError(f"cannot add {kind} to part {name!r}, a {found} block")
        index = self._add(extended(None, kind, ""), name)
        self.unstored.append(Delta(index, kind))
        return index

    def _add(self, block: Block, name: Hashable) -> int:
        if len(self._parts) >= MAX_BLOCKS:
            raise InvalidValueError(f"the reply has reached the limit of {MAX_BLOCKS:,} blocks")
        if name is not None:
            self._named[name] = len(self._parts)
        self._parts.append(_Part(block))
        return len(self._parts) - 1

    def _release_half(self, index: int) -> None:
        part = self._parts[index]
        half, part.half = part.half, ""
        self._extend(index, part.kind, clean_text(half, part.kind))

    def _extend(self, index: int, kind: str, piece: str) -> None:
        part = self._parts[index]
        part.kind = kind if piece or part.half else part.kind
        if not piece:
            return
        part.texts.append(piece)
        part.size += len(piece)
        # Some servers report the usage with every piece.
        last = next((d for d in reversed(self.unstored) if d.kind != "usage"), None)
        if last is not None and last.index == index and last.kind == kind:
            last.texts.append(piece)
        else:
            self.unstored.append(Delta(index, kind, [piece]))


def _check_length(kind: str, length: int) -> None:
    if length >= MAX_SIZE:
        raise InvalidValueError(f"{kind}: longer than the limit of {MAX_SIZE:,} characters")
