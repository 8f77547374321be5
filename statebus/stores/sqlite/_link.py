"""Connections that a forked child never inherits.

SQLite keeps, in the process's memory, which locks it holds on each file. A child that inherited a
connection would believe that it holds them too, even through connections of its own. So a fork
waits for each statement or transaction that is under way, and closes every connection first. The
parent connects again when it next needs to.
"""

import os
import threading
from collections.abc import Callable
from sqlite3 import Connection
from typing import TypeVar

from statebus.errors import MisuseError
from statebus.stores.sqlite import _locks  # noqa: F401  Its fork hook must run after ours.

A = TypeVar("A")
T = TypeVar("T")
#: Something to do with a connection and one argument.
Work = Callable[[Connection, A], T]

_links_lock = threading.RLock()
_links: set["Link"] = set()


class Link:
    """One thread's connection to a file, which is made when it is needed."""

    def __init__(self, path: str, connect: Callable[[], Connection]) -> None:
        self._path = path
        self._pid = os.getpid()
        self._connect = connect
        self._db: Connection | None = None
        self._in_use = threading.Lock()
        with _links_lock:
            if any(link._pid != self._pid and link._path == path for link in _links):
                raise MisuseError(
                    f"{path!r} was open when this process was forked by code that skips Python's "
                    "fork hooks, so it is not safe to use here. Open it only after the fork."
                )
            _links.add(self)

    def use(self, work: Work[A, T], argument: A) -> T:
        """Return ``work(connection, argument)``. It holds up forks, so it must not wait."""
        with self._in_use:
            if self._db is None:
                self._db = self._connect()
            return work(self._db, argument)

    def close(self) -> None:
        with self._in_use:
            self._disconnect()
        with _links_lock:
            _links.discard(self)

    def _disconnect(self) -> None:
        if self._db is not None:
            db, self._db = self._db, None
            db.close()


def _before_fork() -> None:
    _links_lock.acquire()
    for link in _links:
        link._in_use.acquire()
        link._disconnect()


def _after_fork_in_parent() -> None:
    for link in _links:
        link._in_use.release()
    _links_lock.release()


def _after_fork_in_child() -> None:
    _links.clear()
    _links_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
