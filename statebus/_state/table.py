"""A persistent, insertion-ordered table of rows: tuples whose first item is their key.

Rows lie in a `Vector`. All versions of a table share one plain dict of the places where each key
has ever been put, and a version believes a place only if its own row there has that key. So a new
version copies no index, and a lookup costs about as much as one in a dict.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from statebus._state.vector import Vector

Row = TypeVar("Row", bound=tuple[Any, ...])
_second_places = threading.Lock()


class Table(Generic[Row]):
    """A deleted row leaves ``(key,)`` behind, until there are enough of those to rebuild."""

    __slots__ = ("_holes", "_places", "rows")

    def __init__(self, rows: Vector[Row], places: dict[str, Any], holes: int) -> None:
        self.rows = rows
        self._places = places
        self._holes = holes

    @staticmethod
    def of(rows: Iterable[Row] = ()) -> "Table[Row]":
        return NO_ROWS.extend(list(rows))

    def place(self, key: str) -> int:
        """Return the index of the key's row, or -1."""
        places = self._places.get(key)
        if places is None:
            return -1
        rows = self.rows
        for place in (places,) if type(places) is int else reversed(places):
            if place < rows.size and (row := rows.at(place))[0] == key:
                return place if len(row) > 1 else -1
        return -1

    def get(self, key: str) -> Row | None:
        if key not in self._places or (place := self.place(key)) < 0:
            return None
        return self.rows.at(place)

    def add(self, row: Row) -> "Table[Row]":
        """Append a row whose key the table does not have."""
        place = self.rows.size
        if not place:
            return self.extend([row])
        if self._places.setdefault(row[0], place) != place:
            self._remember(row[0], place)
        return Table(self.rows.append(row), self._places, self._holes)

    def extend(self, rows: Sequence[Row]) -> "Table[Row]":
        """`add` many rows."""
        size = self.rows.size
        # Starting afresh lets every empty table be one object that nothing is written into.
        vector, places = (self.rows, self._places) if size else (Vector.empty(), {})
        for place, row in enumerate(rows, size):
            if places.setdefault(row[0], place) != place:
                self._remember(row[0], place)
        return Table(vector.extend(rows), places, self._holes)

    def put(self, row: Row) -> "Table[Row]":
        place = self.place(row[0])
        if place < 0:
            return self.add(row)
        return Table(self.rows.set(place, row), self._places, self._holes)

    def delete(self, key: str) -> "Table[Row]":
        place = self.place(key)
        if place < 0:
            return self
        hole: Any = (key,)
        table = Table(self.rows.set(place, hole), self._places, self._holes + 1)
        return Table.of(table) if table._holes > len(table) else table

    def cut(self, start: int, stop: int) -> "Table[Row]":
        """Remove a run of rows from a table that has no holes, and leave none."""
        if stop == self.rows.size:
            return Table(self.rows.first(start), self._places, 0)
        return Table.of(row for place, row in enumerate(self.rows) if not start <= place < stop)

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
        return self.rows.size - self._holes

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self.rows if len(row) > 1) if self._holes else iter(self.rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Table):
            return NotImplemented
        return self is other or (len(self) == len(other) and list(self) == list(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table.of, (list(self),)


NO_ROWS: Table[Any] = Table(Vector.empty(), {}, 0)
