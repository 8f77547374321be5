"""A persistent, insertion-ordered table of rows: tuples whose first item is their key.

Rows lie in a `Vector`. All versions of a table share one plain dict of the places where each key
has ever been put, and a version believes a place only if its own row there has that key. So a new
version copies no index, and a lookup costs about as much as one in a dict.
"""

import threading
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeAlias, TypeVar

from statebus._state.vector import Vector

Row = TypeVar("Row", bound=tuple[Any, ...])
#: The places of deleted rows, in order. Like the rest of a table, it is never changed in place.
Holes: TypeAlias = "array[int]"
_second_places = threading.Lock()


class Table(Generic[Row]):
    """``rows`` are its rows in order, by index.

    A deleted row leaves a hole, ``(key,)``, so that no other row moves. The table is rebuilt once
    the holes outnumber the rows.
    """

    __slots__ = ("_holes", "_places", "_vector", "rows")

    def __init__(self, vector: Vector[Row], places: dict[str, Any], holes: Holes) -> None:
        self._vector = vector
        self._places = places
        self._holes = holes
        self.rows: Vector[Row] | _AroundHoles[Row] = (
            _AroundHoles(vector, holes) if holes else vector
        )

    @staticmethod
    def of(rows: Iterable[Row] = ()) -> "Table[Row]":
        return NO_ROWS.extend(list(rows))

    def place(self, key: str) -> int:
        """Return the index of the key's row in ``rows``, or -1."""
        place = self._find(key)
        return place - bisect_left(self._holes, place)

    def get(self, key: str) -> Row | None:
        if key not in self._places or (place := self._find(key)) < 0:
            return None
        return self._vector.at(place)

    def add(self, row: Row) -> "Table[Row]":
        """Append a row whose key the table does not have."""
        place = self._vector.size
        if not place:  # See `extend`.
            return Table(Vector.empty().append(row), {row[0]: 0}, self._holes)
        if self._places.setdefault(row[0], place) != place:
            self._remember(row[0], place)
        if self._holes:
            return Table(self._vector.append(row), self._places, self._holes)
        new: Table[Row] = object.__new__(Table)  # Calling the class takes twice as long.
        new.rows = new._vector = self._vector.append(row)
        new._places, new._holes = self._places, self._holes
        return new

    def extend(self, rows: Sequence[Row]) -> "Table[Row]":
        """`add` many rows."""
        size = self._vector.size
        # Starting afresh lets every empty table be one object that nothing is written into.
        vector, places = (self._vector, self._places) if size else (Vector.empty(), {})
        for place, row in enumerate(rows, size):
            if places.setdefault(row[0], place) != place:
                self._remember(row[0], place)
        return Table(vector.extend(rows), places, self._holes)

    def put(self, row: Row) -> "Table[Row]":
        place = self._find(row[0])
        if place < 0:
            return self.add(row)
        return Table(self._vector.set(place, row), self._places, self._holes)

    def delete(self, key: str) -> "Table[Row]":
        place = self._find(key)
        if place < 0:
            return self
        if self.rows.size == 1:
            return NO_ROWS
        if place == self._vector.size - 1:
            return self.before(key)
        hole: Any = (key,)
        holes = self._holes[:]
        insort(holes, place)
        return Table(self._vector.set(place, hole), self._places, holes)._tidied()

    def before(self, key: str) -> "Table[Row]":
        """Return the rows that come before the key's, which the table must have."""
        place = self._find(key)
        holes = self._holes[: bisect_left(self._holes, place)]
        return Table(self._vector.first(place), self._places, holes)._tidied()

    def rows_from(self, start: int) -> list[Row]:
        """Return the rows from that index on."""
        rows = self.rows
        if rows.size - start > rows.size // 8:  # Going through all is quicker than finding each.
            return list(islice(rows, start, None))
        return list(map(rows.at, range(start, rows.size)))

    def _tidied(self) -> "Table[Row]":
        return Table.of(self) if len(self._holes) > self.rows.size else self

    def _find(self, key: str) -> int:
        places = self._places.get(key)
        if places is None:
            return -1
        vector = self._vector
        for place in (places,) if type(places) is int else reversed(places):
            if place < vector.size and (row := vector.at(place))[0] == key:
                return place if len(row) > 1 else -1
        return -1

    def _remember(self, key: str, place: int) -> None:
        with _second_places:
            places = self._places[key]
            if type(places) is int:
                self._places[key] = sorted((places, place))
            elif place > places[-1]:
                places.append(place)
            elif place not in places:
                self._places[key] = sorted((*places, place))

    def __len__(self) -> int:
        return self.rows.size

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Table):
            return NotImplemented
        return self is other or (len(self) == len(other) and list(self) == list(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table.of, (list(self),)


class _AroundHoles(Generic[Row]):
    """The rows of a vector that has holes, indexed as if it had none."""

    __slots__ = ("_holes", "_vector", "size")

    def __init__(self, vector: Vector[Row], holes: Holes) -> None:
        self._vector = vector
        self._holes = holes
        self.size = vector.size - len(holes)

    def at(self, index: int) -> Row:
        holes = self._holes
        if index + len(holes) > holes[-1]:
            return self._vector.at(index + len(holes))
        # Hole number n has holes[n] - n rows before it.
        passed = bisect_right(range(len(holes)), index, key=lambda n: holes[n] - n)
        return self._vector.at(index + passed)

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self._vector if len(row) > 1)


NO_ROWS: Table[Any] = Table(Vector.empty(), {}, array("q"))
