"""Records: bytes that a framework keeps under keys. The state knows only where each one lies."""

from collections.abc import Collection, Iterable

from statebus._model.agent import listed
from statebus._model.values import MAX_SIZE, check_name, wrong_type
from statebus._state.base import Reader, Writer
from statebus._state.buckets import Root
from statebus._state.table import Table
from statebus._state.variables import MAX_KEY
from statebus.errors import InvalidValueError
from statebus.events import Event, RecordsDeleted, RecordStored, StateReset


def apply_stored(root: Root, event: RecordStored) -> None:
    """A key moves to the end, so that a log folds the same without its earlier values."""
    if event.key:
        root.records = root.records.delete(event.key).add((event.key, event.seq))


def apply_deleted(root: Root, event: RecordsDeleted) -> None:
    for key in event.keys:
        root.records = root.records.delete(key)


class RecordSweeper:
    """Takes a log's events in order, and says which of them a rewritten log has no use for."""

    def __init__(self) -> None:
        #: For each key, the emptied form of its latest write, and what that is about.
        self._live: dict[str, tuple[Event, tuple[str, ...] | None]] = {}
        self._dead: list[Event] = []

    def take(self, event: Event) -> None:
        match event:
            case RecordStored() if event.key:
                self._drop([event.key])
                self._live[event.key] = event.replace(key="", value=b"", about=None), event.about
            case RecordsDeleted() if event.keys:
                self._drop(event.keys)
                self._dead.append(event.replace(keys=()))
            case StateReset():
                self._drop(list(self._live))

    def sweep(self, root: Root, erased: Collection[str]) -> list[Event]:
        """Take out the records that go with these messages, and return each emptied event."""
        if erased:
            live = self._live.items()
            self._drop([k for k, (_, ids) in live if ids is None or any(i in erased for i in ids)])
        root.records = Table.of((key, event.seq) for key, (event, _) in self._live.items())
        return self._dead

    def _drop(self, keys: Iterable[str]) -> None:
        self._dead += [self._live.pop(key)[0] for key in keys if key in self._live]


def check_keys(keys: Iterable[str]) -> list[str]:
    return [check_name(key, "keys", MAX_KEY) for key in listed(keys, "keys")]


class RecordReader(Reader):
    __slots__ = ()

    def record_keys(self, prefix: str = "") -> list[str]:
        """Return the keys of the records that start so, in the order of their last write."""
        if not isinstance(prefix, str):
            raise wrong_type("prefix", "a string", prefix)
        return [key for key, _ in self._root.records if key.startswith(prefix)]

    def record_seq(self, key: str) -> int | None:
        """Return the seq of a record's last write, or None if there is no such record."""
        row = self._root.records.get(key)
        return None if row is None else row[1]

    @property
    def erased_at(self) -> int:
        """The seq of the latest erasure or purge, or 0. What was read before it may be gone."""
        return self._root.edits.erased


class RecordWriter(Writer):
    __slots__ = ()

    def set_record(self, key: str, value: bytes, about: Iterable[str] | None = None) -> None:
        """Keep bytes in the log, and out of memory and feeds, for ``session.read_records``.

        ``about`` has the ids of the messages that the value repeats, and erasing any of them
        deletes it. With None, it may repeat any message, and every erasure deletes it.
        """
        self._policy.need_format_2("set_record()")
        key = check_name(key, "key", MAX_KEY)
        if not isinstance(value, bytes | bytearray):
            raise wrong_type("value", "bytes", value)
        if len(value) >= MAX_SIZE:
            raise InvalidValueError(f"value: over the limit of {MAX_SIZE:,} bytes", "value")
        if about is not None:
            about = tuple(check_name(id, "about") for id in listed(about, "about"))
        self._emit(RecordStored, key, bytes(value), about)
        self._settle()

    def delete_records(self, keys: Iterable[str]) -> None:
        """Forget those of the records that exist. ``session.purge_records`` frees their space."""
        if found := tuple(key for key in check_keys(keys) if self._root.records.get(key)):
            self._emit(RecordsDeleted, found)
        self._settle()
