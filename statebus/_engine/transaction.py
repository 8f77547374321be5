"""A block of changes under a session's lock, and the refusal of waits that could never end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from statebus._engine.live import Live
from statebus._state.state import AppState
from statebus.errors import ConflictError, MisuseError, ReentrantError

if TYPE_CHECKING:
    from statebus._engine.core import Core

#: The transactions that this task is inside, or was started from.
ENCLOSING: ContextVar[tuple["Transaction", ...]] = ContextVar("statebus transactions", default=())


class Transaction:
    def __init__(
        self, core: "Core", session_id: str, prepare: Callable[[AppState], None] | None = None
    ) -> None:
        self._core = core
        self._session_id = session_id
        self._prepare = prepare
        self._used = self.is_open = False
        self.waits_for: list[Live] = []

    async def __aenter__(self) -> AppState:
        if self._used:
            raise MisuseError("a transaction runs once; call transaction() again")
        core, self._used = self._core, True
        self._cause = core.admit()
        live = self._live = core.lives.hold(self._session_id)
        await core.wait_for_lock(live)
        try:
            self._base = await core.log.current(live)
            self._draft = core.draft(self._base)
            if self._prepare is not None:
                self._prepare(self._draft)
        except BaseException:
            core.unlock(live)
            raise
        live.transaction, self.is_open = self, True
        ENCLOSING.set((*enclosing(), self))
        return self._draft

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        core, live, draft = self._core, self._live, self._draft
        live.transaction, self.is_open, draft._stage = None, False, "closed"
        ENCLOSING.set(enclosing())
        try:
            if kind is None and draft._events:
                core.check()
                if not await core.commit(live, self._base, draft, self._cause):
                    raise conflict(self._session_id)
        finally:
            core.unlock(live)
            del self._live, self._base, self._draft


def conflict(session_id: str) -> ConflictError:
    return ConflictError(
        f"another writer changed session {session_id!r} first, and nothing was stored; "
        "try again, or use session.update(), which does so by itself"
    )


def enclosing() -> tuple[Transaction, ...]:
    return tuple([transaction for transaction in ENCLOSING.get() if transaction.is_open])


def refuse_deadlock(live: Live) -> None:
    """Raise if the lock is held by an enclosing transaction, or by one that waits for such."""
    mine = enclosing()
    unvisited = [live] if mine else []
    while unvisited:
        holder = unvisited.pop().transaction
        if holder in mine:
            raise ReentrantError(
                f"a write to session {live.session_id!r} would wait for ever on the transaction "
                "that it was made from; change the state that the transaction gave you, or write "
                "after the block"
            )
        unvisited += holder.waits_for if holder else ()


@contextmanager
def waiting_for(live: Live) -> Iterator[None]:
    mine = enclosing()
    for transaction in mine:
        transaction.waits_for.append(live)
    try:
        yield
    finally:
        for transaction in mine:
            transaction.waits_for.remove(live)
