"""The plugin that runs an agent for the sessions that need one."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import anyio

from statebus._engine.core import Core
from statebus._engine.listing import query_of
from statebus._engine.plugin import Plugin
from statebus._engine.runs.attempt import Attempt, Declined, Terms
from statebus._engine.runtime.calling import describe, pass_on_cancellation
from statebus._engine.runtime.sync import Notifier
from statebus._engine.runtime.tasks import Job
from statebus._engine.session import Session, Turn
from statebus._engine.turn.children import STEM, is_descendant
from statebus._model.values import check_count, check_seconds, new_id, wrong_type
from statebus._state import runs
from statebus._state.subscribers import is_async, logger
from statebus.errors import (
    MisuseError,
    RefusedError,
    SessionDeleted,
    StepLimitError,
    StoreError,
    StoreUnavailableError,
    TurnLostError,
    WindowTooSmallError,
)

Agent = Callable[[Turn], Awaitable[object]]

#: The least and the most seconds between two listings of the ready sessions.
_LIST_EVERY = (0.01, 1.0)
#: Seconds before a session is tried again: at first, at most, and after an error of its own.
_DEFER = (0.02, 1.0, 30.0)
#: Seconds for an interrupted turn to end before the rest of the bus begins to close.
_TIDY = 1.0
_PAGE = 500
_FINAL = (RefusedError, StepLimitError, WindowTooSmallError)


class Worker(Plugin):
    """Calls ``agent(turn)`` for each sent message, and again for each run that is unfinished.

    It runs ``concurrency`` sessions at a time, of those with the metadata in ``where``. A run that
    raises or crashes without progress is tried ``retries`` times more, after an error with a pause
    of ``backoff`` seconds that doubles. When the bus closes, running steps get ``drain`` seconds.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        concurrency: int = 100,
        where: Mapping[str, Any] | None = None,
        drain: float = 25.0,
        retries: int = 5,
        backoff: float = 0.5,
    ) -> None:
        if not is_async(agent):
            raise wrong_type("agent", "an async function of a turn", agent)
        self.agent = agent
        self._concurrency = check_count(concurrency, "concurrency", 1)
        self._drain = 0 if drain == 0 else check_seconds(drain, "drain")
        self._terms = Terms(
            query_of(1, where, None).labels,
            check_count(retries, "retries"),
            check_seconds(backoff, "backoff"),
        )
        self._dispatcher: _Dispatcher | None = None

    async def start(self) -> None:
        if self._dispatcher is not None and self._dispatcher.core.lifetime.open:
            raise MisuseError("a Worker serves one bus at a time; make another")
        core = self.bus._core
        core.pipeline.need_format_2("Worker")
        self._dispatcher = _Dispatcher(
            core, self.agent, self._terms, self._concurrency, self._drain
        )
        core.workers.append(self._dispatcher)


class _Dispatcher:
    """A worker's life on one bus, from `begin` to `drain`."""

    def __init__(
        self, core: Core, agent: Agent, terms: Terms, concurrency: int, drain: float
    ) -> None:
        self.core = core
        self._agent = agent
        self._terms = terms
        self._concurrency = concurrency
        self._drain = drain
        self._turns: dict[str, Turn] = {}
        #: The sessions that were ready at the last listing and have not been tried, oldest first.
        self._ready: dict[str, None] = {}
        #: When each declined session may be tried again, and the pause that led to that.
        self._deferred: dict[str, tuple[float, float]] = {}
        #: The one turn whose run may be what has crashed other workers.
        self._suspect: Turn | None = None
        self._is_stale = True
        self._changed = Notifier()
        self._leaving = anyio.Event()
        self._job: Job | None = None

    @property
    def running(self) -> int:
        return sum(turn._writer.stage == "running" for turn in self._turns.values())

    @property
    def waiting(self) -> int:
        return len(self._ready)

    def begin(self) -> None:
        self._job = self.core.tasks.start(self._dispatch)

    async def drain(self) -> None:
        """Have each run hand over after its step, and interrupt those that take too long."""
        self._leaving.set()
        parents = self._parents()
        for session_id, turn in self._turns.items():
            if not is_descendant(session_id, parents):  # A child is part of its parent's step.
                turn._writer.leave()
        try:
            await self._wait_for_turns(self._drain)
        finally:
            if self._job is not None:
                self._job.scope.cancel()
            self._ready = {}
            for turn in self._turns.values():
                turn._run.interrupt()
        await self._wait_for_turns(_TIDY)

    async def _wait_for_turns(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            while self._turns:
                await self._changed.next().wait()

    async def _dispatch(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self.core.moves.hear(self._heard))
            stack.enter_context(self.core.reaper.watch(self._held_elsewhere))
            earliest = latest = 0.0
            while True:
                if (began := time.monotonic()) >= (earliest if self._is_stale else latest):
                    await self._list_ready()
                    now = time.monotonic()
                    earliest = now + min(max(_LIST_EVERY[0], 3 * (now - began)), _LIST_EVERY[1])
                    latest = now + _LIST_EVERY[1]
                self._start_what_fits()
                now = time.monotonic()
                again = [until for until, _ in self._deferred.values() if until > now]
                latest = max(min([latest, *again]), earliest)
                with anyio.move_on_after((earliest if self._is_stale else latest) - now):
                    await self._changed.next().wait()

    def _heard(self, session_id: str | None) -> None:
        if not (self._is_stale or session_id is None or session_id in self._turns):
            self._is_stale = True
            self._changed.notify()

    async def _list(self, need: str) -> list[str]:
        """Return the ids, oldest first. A backlog's whole listings would take far more memory."""
        store, labels = self.core.store, [need, *self._terms.labels]
        ids: list[str] = []
        after = None
        while True:
            page = await store.sessions(_PAGE, after, labels)
            ids += [listing.session_id for listing in page]
            if len(page) < _PAGE:
                return ids[::-1]
            after = page[-1].position

    async def _held_elsewhere(self) -> list[str]:
        return [id for id in await self._list("held") if id not in self._turns]

    async def _list_ready(self) -> None:
        self._is_stale = False
        try:
            ready = await self._list("ready")
        except StoreError as error:
            logger.warning("a worker waits for the store: %s", error)
            return
        self._deferred = {id: self._deferred[id] for id in ready if id in self._deferred}
        self._ready = {id: None for id in ready if id not in self._turns}

    def _start_what_fits(self) -> None:
        """A child starts beside its parent even with no room, since the parent may wait for it."""
        now, parents = time.monotonic(), self._parents()
        for session_id in list(self._ready):
            has_room = len(self._turns) < self._concurrency and not self._leaving.is_set()
            if not (has_room or parents):
                break
            if not has_room and not is_descendant(session_id, parents):
                continue
            if self._deferred.get(session_id, (now,))[0] <= now:
                del self._ready[session_id]
                turn = Session(self.core, session_id).turn(id=runs.WORKER_TURN + new_id())
                self._turns[session_id] = turn
                turn._run = Attempt(turn._writer, self._terms, partial(self._admit_suspect, turn))
                self.core.tasks.start(self._serve, turn, turn._run)

    def _parents(self) -> set[str]:
        return {id[:STEM] for id, turn in self._turns.items() if turn._writer.children}

    def _admit_suspect(self, turn: Turn) -> bool:
        """Suspects run one at a time, so that the guilty one uses up nobody else's retries."""
        self._suspect = self._suspect or turn
        return self._suspect is turn

    async def _serve(self, turn: Turn, attempt: Attempt) -> None:
        session_id = turn.session.id
        try:
            async with turn:
                self._deferred.pop(session_id, None)
                await self._work(turn, attempt)
        except Declined:
            _, pause = self._deferred.get(session_id, (0, _DEFER[0] / 2))
            self._defer(session_id, min(2 * pause, _DEFER[1]))
        except Exception as error:
            is_lost = turn._writer.start and isinstance(error, TurnLostError | SessionDeleted)
            if not (is_lost or (attempt.was_interrupted and isinstance(error, MisuseError))):
                self.core.publisher.report(error, None, self._agent)
            if turn._writer.start is None:
                self._defer(
                    session_id, _DEFER[1 if isinstance(error, StoreUnavailableError) else 2]
                )
        finally:
            del self._turns[session_id]
            self._acquit(turn)
            if turn._writer.suspended:
                self.core.cache.evict(session_id)
            self._is_stale = True
            self._changed.notify()

    def _defer(self, session_id: str, pause: float) -> None:
        self._deferred[session_id] = time.monotonic() + pause, pause

    async def _work(self, turn: Turn, attempt: Attempt) -> None:
        if attempt.pause:
            with anyio.move_on_after(attempt.pause):
                await self._leaving.wait()
        if turn._writer.is_leaving:
            await turn._writer.suspend("interrupted")
        watch = self.core.tasks.start(self._await_progress, turn) if self._suspect is turn else None
        try:
            await self._agent(turn)
        except Exception as error:
            attempt.is_final = isinstance(error, _FINAL)
            raise
        except BaseException as error:
            await pass_on_cancellation(error)
            raise RuntimeError(f"the agent raised {describe(error, 200)}") from error
        finally:
            if watch is not None:
                watch.scope.cancel()

    async def _await_progress(self, turn: Turn) -> None:
        await self.core.heads.until(turn._writer.session, runs.made_progress)
        self._acquit(turn)

    def _acquit(self, turn: Turn) -> None:
        if self._suspect is turn:
            self._suspect, self._deferred, self._is_stale = None, {}, True
            self._changed.notify()
