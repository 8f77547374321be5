"""Waiting for a session's lock, and refusing the waits that could never end.

Only a transaction holds a lock while its user's code runs, so only transactions can deadlock. Each
records the locks that it waits for, and a wait that would close a cycle raises instead.
"""

from statebus._engine.runtime.sync import FifoLock
from statebus._engine.runtime.tasks import task_local
from statebus._engine.storage.cache import CachedSession
from statebus.errors import ReentrantError


class OpenTransaction:
    """Marks a lock as held by this task, and by the tasks that it starts, until `close`."""

    def __init__(self, lock: FifoLock) -> None:
        self.lock = lock
        self.waits_for: list[FifoLock] = []
        lock.owner = self
        _ENCLOSING.set((*enclosing(), self))

    def close(self) -> None:
        self.lock.owner = None
        _ENCLOSING.set(enclosing())


_ENCLOSING = task_local("statebus transactions", tuple[OpenTransaction, ...]())


def enclosing() -> tuple[OpenTransaction, ...]:
    """Return the transactions that this task is inside, or was started from."""
    return tuple([each for each in _ENCLOSING.get() if each.lock.owner is each])


def refuse_deadlock(session: CachedSession) -> None:
    """Raise if the lock is held by an enclosing transaction, or by one that waits for such."""
    mine = enclosing()
    unvisited = [session.lock] if mine else []
    while unvisited:
        holder = unvisited.pop().owner
        if holder in mine:
            raise ReentrantError(
                f"a write to session {session.id!r} would wait for ever on the transaction "
                "that it was made from; change the state that the transaction gave you, or write "
                "after the block"
            )
        unvisited += holder.waits_for if holder else ()


async def acquire(session: CachedSession) -> None:
    refuse_deadlock(session)
    mine = enclosing()
    for transaction in mine:
        transaction.waits_for.append(session.lock)
    try:
        await session.lock.acquire()
    finally:
        for transaction in mine:
            transaction.waits_for.remove(session.lock)
