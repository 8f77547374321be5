"""What a saver remembers of its threads, and running plain code against their records.

Code that reads records never waits. It raises `Unread` for those that are not in memory, and is
run again once they are. So it can run inside a commit, where it sees every other writer's work.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

import anyio

from statebus import AppState, ImmutableState, Message, Session
from statebus.integrations.langgraph._records import THREAD, VALUE, Ref, digest, folder_of, unpack

T = TypeVar("T")
State = AppState | ImmutableState

_MAX_THREADS, _MAX_BYTES = 128, 32 << 20
#: How many lists of a thread are kept whole, as bases for new ones.
_MAX_LISTS = 8
#: Seconds for which writes wait for their checkpoint.
_PATIENCE = 2.0
DIGESTED = "langgraph:"


def session_id_of(thread_id: object) -> str:
    """Return the thread's id, or a digest of one that cannot name a session."""
    name = str(thread_id)
    is_fit = 0 < len(name) <= 256 and not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name)
    return name if is_fit else DIGESTED + digest(name, 20)


class Unread(Exception):
    def __init__(self, seqs: dict[str, int]) -> None:
        self.seqs = seqs


@dataclass
class Waiting:
    """Writes that have come before their checkpoint, whose key this is."""

    key: str
    is_stored: bool = False


class Thread:
    """One thread's cache. Only the holder of ``lock`` uses it."""

    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)
        self.users = 0
        #: Why the last checkpoint was not stored, until the next run begins.
        self.failure: Exception | None = None
        self.waiting: dict[Callable[[Any], None], Waiting] = {}
        self._waits: set[anyio.Event] = set()
        self._clear(None)

    def _clear(self, epoch: Hashable) -> None:
        self._epoch = epoch
        self.size = 0
        #: Each record that was read or written, with its seq.
        self.records: dict[str, tuple[int, Any]] = {}
        #: Each body's message, with the body and the view that it was made of.
        self.messages: dict[str, tuple[object, Message | None, Any]] = {}
        #: Those of the messages that need no check, as nothing has been edited since their last.
        self.checked: dict[str, Any] = {}
        #: The latest value of each message, and its ref. One with no id is also under its ref.
        self.known: dict[Hashable, tuple[Any, Ref]] = {}
        self.lists: dict[str, list[Ref]] = {}
        #: Every key as of a seq, by folder and in the order of writing, and each folder's greatest.
        self.folders: dict[str, dict[str, None]] = {}
        self.greatest: dict[str, str] = {}
        self._indexed = 0

    def check(self, state: State) -> None:
        """Catch up, or start again if the session has been erased, pruned, reset or deleted."""
        epoch = state.cursor.rpartition(".")[0], state.erased_at, state.record_seq(THREAD)
        if epoch != self._epoch or state.seq < self._indexed:
            self._clear(epoch)
        if state.seq != self._indexed:
            self.checked.clear()
            # Nothing is deleted within an epoch, and the keys that were written since come last.
            keys = reversed(state.record_keys("lg/"))
            new = list(takewhile(lambda key: (state.record_seq(key) or 0) > self._indexed, keys))
            self.index(reversed(new), state.seq)

    def index(self, keys: Iterable[str], seq: int) -> None:
        for key in keys:
            self.folders.setdefault(folder := folder_of(key), {})[key] = None
            self.greatest[folder] = max(key, self.greatest.get(folder, key))
        self._indexed = seq

    def keep_list(self, key: str, refs: list[Ref]) -> None:
        self.lists.pop(key, None)
        self.lists[key] = refs
        if len(self.lists) > _MAX_LISTS:
            del self.lists[next(iter(self.lists))]

    async def settle(self, session: Session, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat ``attempt`` until it has every record that it needs."""
        values: list[str] = []
        async with self.lock:
            try:
                while True:
                    try:
                        return await attempt()
                    except Unread as unread:
                        seqs = unread.seqs
                    for key, data in (await session.read_records(list(seqs))).items():
                        self.records[key] = seqs[key], unpack(key, data)
                        if key.startswith(VALUE):
                            values.append(key)
                        else:
                            self.size += len(data)
            except Exception:
                self._clear(None)  # It may have seen a state that was never stored.
                raise
            finally:
                for key in values:  # These may be of any size.
                    self.records.pop(key, None)

    def announce(self, failure: Exception | None) -> None:
        self.failure = failure
        while self._waits:
            self._waits.pop().set()

    async def wait_for(self, session: Session, key: str, write: Callable[[Any], None]) -> bool:
        """Wait for a checkpoint that is on its way. Returns whether ``write`` has yet to be stored.

        The checkpoint's own commit may have taken it along, and if that failed it is dropped.
        """
        if self._epoch is None:
            async with self.lock:
                self.check(await session.snapshot())
        waiting = self.waiting[write] = Waiting(key)
        try:
            with anyio.move_on_after(_PATIENCE):
                while key not in self.folders.get(folder_of(key), ()):
                    if self.failure is not None:
                        return False
                    self._waits.add(stored := anyio.Event())
                    await stored.wait()
        finally:
            self.waiting.pop(write, None)
        return not waiting.is_stored


class Threads:
    """The caches of the threads that were used last. Only the bus's loop uses it."""

    def __init__(self) -> None:
        self._threads: OrderedDict[str, Thread] = OrderedDict()

    @contextmanager
    def using(self, session_id: str) -> Iterator[Thread]:
        threads = self._threads
        thread = threads.pop(session_id) if session_id in threads else Thread()
        threads[session_id] = thread
        thread.users += 1
        try:
            yield thread
        finally:
            size = sum(one.size for one in threads.values())
            for id, oldest in list(threads.items()):
                if size <= _MAX_BYTES and len(threads) <= _MAX_THREADS:
                    break
                if not oldest.users:
                    size -= threads.pop(id).size
            thread.users -= 1
