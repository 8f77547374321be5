"""A reply as its writer has it: the blocks so far, and the deltas that are not stored yet."""

from collections.abc import Hashable

import attrs

from statebus._model.blocks import MAX_BLOCKS, Block, ToolResultBlock, ToolUseBlock, as_blocks
from statebus._model.usage import Usage
from statebus._model.values import MAX_SIZE, clean_text, wrong_type
from statebus._state.reply import extended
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
    """``half`` is the first half of a surrogate pair, held back until the next piece."""

    block: Block
    kind: str = "text"
    texts: list[str] = attrs.Factory(list)
    half: str = ""
    size: int = 0
    unfinished: bool = False

    def whole(self) -> Block:
        if self.texts:
            self.block, self.texts = extended(self.block, self.kind, "".join(self.texts)), []
        return self.block


class Pieces:
    def __init__(self) -> None:
        self.unstored: list[Delta] = []
        self._parts: list[_Part] = []
        self._named: dict[Hashable, int] = {}
        self._usage: Usage | None = None

    def current(self, name: Hashable) -> Block | None:
        index = len(self._parts) - 1 if name is None else self._named.get(name, -1)
        return self._parts[index].whole() if index >= 0 else None

    def append(self, kind: str, piece: object, name: Hashable) -> None:
        if not isinstance(piece, str):
            raise wrong_type(kind, "a string", piece)
        if not piece:
            return
        index = self.open_call(name) if kind == "arguments" else self._text_part(kind, name)
        part = self._parts[index]
        if part.size + len(piece) >= MAX_SIZE:
            raise InvalidValueError(f"{kind}: longer than the limit of {MAX_SIZE:,} characters")
        piece, part.half = part.half + piece, ""
        if "\ud800" <= piece[-1] <= "\udbff":
            piece, part.half = piece[:-1], piece[-1]
        self._extend(index, kind, piece)

    def put(self, block: Block, name: Hashable, *, unfinished: bool = False) -> None:
        if not isinstance(block, Block) or isinstance(block, ToolResultBlock):
            raise wrong_type("block", "a block of an assistant message", block)
        index = self._named.get(name, -1)
        if index < 0:
            index = self._add(as_blocks(block)[0], name)
        self._parts[index] = _Part(block, unfinished=unfinished)
        self.unstored.append(Delta(index, "call" if unfinished else "block", block=block))

    def end_call(self, name: Hashable) -> None:
        index = self.open_call(name)
        self._release_half(index)
        call = self._parts[index].whole()
        assert isinstance(call, ToolUseBlock)
        self._parts[index] = _Part(call.with_arguments(call.arguments or ""))
        self.unstored.append(Delta(index, "block", block=self._parts[index].block))

    def set_usage(self, usage: Usage) -> None:
        self._usage = usage
        self.unstored.append(Delta(0, "usage", usage=usage))

    def open_call(self, name: Hashable) -> int:
        indexes = range(len(self._parts)) if name is None else [self._named.get(name, -1)]
        for index in reversed(indexes):
            if index >= 0 and self._parts[index].unfinished:
                return index
        raise InvalidValueError("the reply has no such unfinished call; use start_call() first")

    def take(self, *, last: bool = False) -> list[Delta]:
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
        self._extend(index, part.kind, half)

    def _extend(self, index: int, kind: str, piece: str) -> None:
        part = self._parts[index]
        part.kind = kind if piece or part.half else part.kind
        if not piece:
            return
        piece = clean_text(piece, kind)
        part.texts.append(piece)
        part.size += len(piece)
        last = self.unstored[-1] if self.unstored else None
        if last is not None and (last.index, last.kind) == (index, kind):
            last.texts.append(piece)
        else:
            self.unstored.append(Delta(index, kind, [piece]))
