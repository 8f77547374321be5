"""A bus that opens on first use, and takes calls from any thread or event loop."""

import asyncio
import atexit
import contextvars
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple, cast

import anyio

from statebus._engine.bus import StateBus
from statebus._engine.core import Core
from statebus._engine.hosting.pending import Pending, hand_over
from statebus._engine.hosting.run import Run
from statebus._engine.session import Turn, enclosing_turn
from statebus._engine.turn.turn import IfBusy
from statebus.errors import ReentrantError, SetupError
from statebus.stores import MemoryStore, Store, store_for
from statebus.stores._url import ServerUrl

T = TypeVar("T")
Args = TypeVarTuple("Args")
Source = str | os.PathLike[str] | Store | StateBus

#: The options of a server's URL that choose a database. A store's repr leaves all options out.
_PLACE_OPTIONS = ("db", "dbname", "host", "hostaddr", "port", "service")

_links: weakref.WeakValueDictionary[Hashable, "Link"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def link_to(source: Source) -> "Link":
    if source is None:  # Most likely a setting that is missing.
        raise SetupError('None names no store; give a path, a URL, a bus or ":memory:"')
    if isinstance(source, MemoryStore):
        raise SetupError("a MemoryStore serves one event loop; give the bus that is open on it")
    key: Hashable = id(source)
    if not isinstance(source, Store | StateBus):
        store = store_for(source)
        if path := getattr(store, "_path", None):
            key, source = _place_of(store), path
        else:  # A URL's user and options count, as they may lead to other data.
            key = "memory" if isinstance(store, MemoryStore) else os.fspath(source)
    with _lock:
        link = _links.get(key)
        if link is None:
            link = _links[key] = Link(source)
        return link


def _place_of(store: Store) -> str | None:
    """Name where a store keeps its data, in the same words for every store object that does."""
    if isinstance(path := getattr(store, "_path", None), Path):
        return os.path.realpath(path)
    if isinstance(store, MemoryStore):
        return None
    url = getattr(getattr(store, "_server", None), "url", None)
    options = url.options if isinstance(url, ServerUrl) else {}
    return f"{store!r} {[options.get(name) for name in _PLACE_OPTIONS]}"


class Link:
    """The way to one bus. If that is not open when it is first used, it gets a thread of its own.

    It then stays open until `close`, or until Python exits.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._store = source.store if isinstance(source, StateBus) else store_for(source)
        self._host: _Host | None = None

    def call(self, fn: Callable[[StateBus, *Args], Awaitable[T]], *args: *Args) -> Pending[T]:
        """Run ``await fn(bus, *args)`` on the bus's loop."""
        return hand_over(self._opened(), lambda core: fn(cast(StateBus, core.sender), *args))

    def run(
        self,
        session_id: str,
        *,
        on_stop: Callable[[], object] | None = None,
        if_busy: IfBusy = "wait",
    ) -> Run:
        """Return a run of a session, not open yet. Inside a turn of that session, it joins it."""
        turn = enclosing_turn(lambda turn: turn.session.id == session_id and self._reaches(turn))
        opened = self._opened if turn is None else (lambda: _ready(turn._core))
        return Run(self, opened, session_id, on_stop, if_busy, turn)

    def close(self) -> None:
        """Close the bus if this link opened it. One that it made opens again on the next use."""
        with _lock:
            host, self._host = self._host, None
        if host is not None:
            host.close()

    def _reaches(self, turn: Turn) -> bool:
        store, place = turn._core.store, _place_of(self._store)
        return store is self._store or (place is not None and place == _place_of(store))

    def _opened(self) -> "Future[Core]":
        with _lock:
            if self._host is None or not self._host.is_usable():
                if isinstance(self._source, StateBus) and self._source._core.lifetime.begun:
                    return _ready(self._source._core)
                self._host = _Host(self._new_bus)
            return self._host.opened

    def _new_bus(self) -> StateBus:
        if isinstance(self._source, StateBus):
            return self._source
        # Memory lives in its store object. Any other is made anew, as a forked process needs.
        return StateBus(self._store if isinstance(self._store, MemoryStore) else self._source)

    def __repr__(self) -> str:
        return f"<Link to {self._store!r}>"


def _ready(core: Core) -> "Future[Core]":
    opened: Future[Core] = Future()
    opened.set_result(core)
    return opened


class _Host:
    """A thread that keeps a bus open. Meanwhile it keeps its link alive, for others to share."""

    def __init__(self, new_bus: Callable[[], StateBus]) -> None:
        self.opened: Future[Core] = Future()
        self._new_bus = new_bus
        self._leave: Future[None] = Future()
        self._leave.set_running_or_notify_cancel()
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=contextvars.Context().run, args=[anyio.run, self._main], name="statebus"
        )
        self._thread.daemon = True
        atexit.register(self.close)
        self._thread.start()

    def is_usable(self) -> bool:
        has_failed = self.opened.done() and self.opened.exception() is not None
        return self._pid == os.getpid() and not has_failed

    async def _main(self) -> None:
        try:
            async with self._new_bus() as bus:
                self.opened.set_result(bus._core)
                await asyncio.wrap_future(self._leave)
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)
        finally:
            atexit.unregister(self.close)

    def close(self) -> None:
        if threading.current_thread() is self._thread:
            raise ReentrantError("close() on the bus's own thread would wait on itself")
        if self._pid == os.getpid():
            with suppress(Exception):  # Python may be exiting as another thread closes it.
                self._leave.set_result(None)
            self._thread.join()
