"""A persistent list: every version stays valid, and versions share nearly everything.

Full chunks of 32 items hang in a tree of tuples. The newest items lie in a ``tail`` list that
versions share, each seeing only as many as its own size allows. The version that sees the whole
tail appends in place; any other first copies its part.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Node = tuple[Any, ...]
_BITS = 5
_WIDTH = 1 << _BITS
_MASK = _WIDTH - 1


class Vector(Generic[T]):
    __slots__ = ("_root", "_shift", "_start", "_tail", "size")

    def __init__(self, size: int, start: int, shift: int, root: Node, tail: list[T]) -> None:
        self.size = size
        self._start = start
        self._shift = shift
        self._root = root
        self._tail = tail

    @staticmethod
    def empty() -> "Vector[Any]":
        return Vector(0, 0, _BITS, (), [])

    def at(self, index: int) -> T:
        if index >= self._start:
            return self._tail[index - self._start]
        return self._chunk(index)[index & _MASK]

    def append(self, item: T) -> "Vector[T]":
        start, tail = self._start, self._tail
        used = self.size - start
        if used == _WIDTH:
            root, shift = self._root, self._shift
            if start >> _BITS >= 1 << shift:
                root, shift = (root,), shift + _BITS
            root = _hang(root, shift, start, tuple(tail[:_WIDTH]))
            return Vector(self.size + 1, self.size, shift, root, [item])
        if len(tail) == used:
            tail.append(item)
        # Checked after the append, because another thread may have got there first.
        if tail[used] is not item:
            tail = [*tail[:used], item]
        new: Vector[T] = object.__new__(Vector)  # Calling the class takes twice as long.
        new.size, new._start, new._tail = self.size + 1, start, tail
        new._shift, new._root = self._shift, self._root
        return new

    def extend(self, items: Sequence[T]) -> "Vector[T]":
        vector, done = self, 0
        while done < len(items):
            vector = vector.append(items[done])
            used = vector.size - vector._start
            more = items[done + 1 : done + 1 + _WIDTH - used]
            tail, done = [*vector._tail[:used], *more], done + 1 + len(more)
            vector = Vector(
                vector.size + len(more), vector._start, vector._shift, vector._root, tail
            )
        return vector

    def set(self, index: int, item: T) -> "Vector[T]":
        root, tail = self._root, self._tail
        if index >= self._start:
            tail = tail[: self.size - self._start]
            tail[index - self._start] = item
        else:
            root = _swap(root, self._shift, index, item)
        return Vector(self.size, self._start, self._shift, root, tail)

    def first(self, size: int) -> "Vector[T]":
        if size >= self._start:
            return Vector(size, self._start, self._shift, self._root, self._tail)
        return Vector(size, size & ~_MASK, self._shift, self._root, list(self._chunk(size)))

    def __iter__(self) -> Iterator[T]:
        for index in range(0, self._start, _WIDTH):
            yield from self._chunk(index)
        yield from self._tail[: self.size - self._start]

    def _chunk(self, index: int) -> Sequence[T]:
        node, shift = self._root, self._shift
        while shift:
            node = node[index >> shift & _MASK]
            shift -= _BITS
        return node


def _hang(node: Node, shift: int, index: int, chunk: Node) -> Node:
    slot = index >> shift & _MASK
    if shift > _BITS:
        chunk = _hang(node[slot] if slot < len(node) else (), shift - _BITS, index, chunk)
    return (*node[:slot], chunk)


def _swap(node: Node, shift: int, index: int, item: object) -> Node:
    slot = index >> shift & _MASK
    copy = list(node)
    copy[slot] = _swap(node[slot], shift - _BITS, index, item) if shift else item
    return tuple(copy)
