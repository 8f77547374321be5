"""A block of changes under a session's lock."""

from collections.abc import Callable

from statebus._engine.core import Core
from statebus._engine.write.locks import OpenTransaction
from statebus._engine.write.pipeline import conflict
from statebus._state.state import AppState
from statebus.errors import ConflictError, MisuseError, SessionDeleted

Check = Callable[[AppState], None]


class DeletedConflictError(ConflictError, SessionDeleted):
    """The session was deleted while a transaction on it was open."""


class Transaction:
    """A write whose change is the body of an ``async with`` block, and so cannot run again.

    ``before`` and ``after`` see the working copy on either side of the block, and may refuse it.
    """

    def __init__(
        self, core: Core, session_id: str, before: Check | None = None, after: Check | None = None
    ) -> None:
        self._pipeline = core.pipeline
        self._session_id = session_id
        self._before = before
        self._after = after
        self._used = False

    async def __aenter__(self) -> AppState:
        if self._used:
            raise MisuseError("a transaction runs once; call transaction() again")
        pipeline, self._used = self._pipeline, True
        write = await pipeline.begin(self._session_id)
        try:
            state = pipeline.start_change(write, await pipeline.latest(write))
            if self._before is not None:
                self._before(state)
        except BaseException:
            pipeline.end(write)
            raise
        write.deadline = 0.0  # The time that the block takes is not time spent on an outage.
        self._write, self._open = write, OpenTransaction(write.session.lock)
        return state

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        pipeline, write = self._pipeline, self._write
        del self._write
        self._open.close()
        write.state._stage = "closed"
        try:
            if kind is not None or not write.state._events:
                return
            if self._after is not None:
                self._after(write.state)
            if await pipeline.commit(write):
                return
            if write.base.log_id in ("", (await pipeline.latest(write)).log_id):
                raise conflict(self._session_id)
            raise DeletedConflictError(
                f"session {self._session_id!r} has been deleted, and nothing was stored"
            )
        finally:
            pipeline.end(write)
