"""Read-only faces of a `Table`. Each shows one version, whatever happens to the state later."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

from statebus._model.message import Message
from statebus._model.values import FrozenDict, FrozenList
from statebus._state.table import Table

V = TypeVar("V")


class Transcript(Sequence[Message]):
    __slots__ = ("_rows",)
    __setitem__ = __delitem__ = append = extend = insert = pop = clear = FrozenList.append

    def __init__(self, table: Table[Any]) -> None:
        self._rows = table.rows

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        try:
            places = range(self._rows.size)[index]
        except IndexError:
            raise IndexError(f"no message {index} in a transcript of {len(self)}") from None
        if isinstance(places, range):
            return [self._rows.at(place).message for place in places]
        message: Message = self._rows.at(places).message
        return message

    def __len__(self) -> int:
        return self._rows.size

    def __iter__(self) -> Iterator[Message]:
        return map(operator.itemgetter(1), self._rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Transcript | list | tuple):
            return NotImplemented
        if isinstance(other, Transcript) and other._rows is self._rows:
            return True
        return len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<transcript of {len(self)} messages>"


class Lookup(Mapping[str, V]):
    """Maps each row's key to its second item."""

    __slots__ = ("_table",)
    __setitem__ = __delitem__ = update = setdefault = pop = clear = FrozenDict.clear

    def __init__(self, table: Table[Any]) -> None:
        self._table = table

    def __getitem__(self, key: str) -> V:
        row = self._table.get(key)
        if row is None:
            raise KeyError(key)
        value: V = row[1]
        return value

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[str]:
        return (row[0] for row in self._table)

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Lookup) and other._table is self._table
        return same or super().__eq__(other)

    def __repr__(self) -> str:
        return repr(dict(self))
