"""A session: a cheap handle on one log."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import attrs

from statebus._engine.core import Core
from statebus._engine.feed import Feed, Watch
from statebus._engine.handle import Handle
from statebus._engine.lease import recover_if_dead
from statebus._engine.listing import SessionInfo, info_of
from statebus._engine.log import PAGE
from statebus._engine.turn import IfBusy, Turn
from statebus._model.agent import listed
from statebus._model.event import parse_cursor
from statebus._model.values import check_count, check_name, wrong_type
from statebus._state import turns
from statebus._state.state import AppState, ImmutableState, fold_next
from statebus.errors import ConflictError, InvalidValueError, NotFoundError
from statebus.events import Event, ToolStatusChanged
from statebus.stores import Head

T = TypeVar("T")


class Session(Handle):
    """One conversation. Nothing exists until its first write, and every write returns stored."""

    __slots__ = ()

    def __init__(self, core: Core, session_id: str) -> None:
        self._core = core
        self._session_id = check_name(session_id, "session_id")

    @property
    def id(self) -> str:
        return self._session_id

    async def info(self) -> SessionInfo | None:
        """Return the times and the metadata, without loading the session. None if there is none."""
        self._core.check()
        listing = await self._core.store.describe(self.id)
        return None if listing is None else info_of(listing)

    async def history(self, after: int | str = 0, limit: int | None = None) -> list[Event]:
        """Return the stored events after a seq or a cursor."""
        self._core.check()
        log_id, seq = parse_cursor(after) if isinstance(after, str) else ("", after)
        at = Head(log_id, check_count(seq, "after"))
        last = 2**62 if limit is None else at.seq + check_count(limit, "limit")
        if last == at.seq:
            return []
        head, events = await self._core.log.read(self.id, at, min(PAGE, last - at.seq))
        rest = Head(head.log_id, at.seq + len(events))
        await self._core.log.scan(self.id, rest, min(head.seq, last), events.extend)
        return events

    def follow(self, after: str | int | None = None) -> Feed:
        """Replay the events after a cursor or a seq, then deliver new ones from any process.

        With no position, or one that the log cannot serve, the first item is a `Snapshot`.
        """
        return Feed(self._core, self.id, after)

    def watch(self, select: Callable[[ImmutableState], T]) -> Watch[T]:
        """Deliver ``select(state)`` now, and again whenever an event changes it."""
        return Watch(self.follow(), select)

    def turn(self, if_busy: IfBusy = "wait", id: str | None = None) -> Turn:
        """Hold the session for one run of an agent loop. Turns run one at a time, everywhere."""
        return Turn(self, if_busy, id)

    async def cancel(self, turn_id: str | None = None) -> bool:
        """Ask the running turn, or exactly that one, to stop. Returns whether there was one."""
        running = await self._write(turns.request_cancel, turn_id)
        if running:
            await self.recover()
        return running

    async def recover(self) -> bool:
        """End a turn whose holder's lease has run out, as the next turn would, and say if so."""
        return await recover_if_dead(self._core, self.id)

    async def delete(self) -> bool:
        """Remove the session and its whole log. Returns whether there was one."""
        self._core.admit()
        return await self._core.tasks.finish(self._core.delete, self.id)

    async def fork(self, new_id: str, seq: int | None = None) -> "Session":
        """Copy the log, up to ``seq``, into a new session with ``forked_from`` in its metadata.

        A turn that was running at that point is ended in the copy, as after a crash, and a call
        that was approved but had not started must be approved again.
        """
        fork = Session(self._core, new_id)
        state = await self.snapshot(seq)
        if not state.seq and await self.info() is None:
            raise NotFoundError(f"there is no session {self.id!r} to fork")
        events: list[Event] = []
        await self._core.log.scan(self.id, Head(state._root.log_id, 0), state.seq, events.extend)
        await fork._write(_start_fork, state, events)
        return fork

    async def restore(self, events: Iterable[Event]) -> int:
        """Append events from a copy of a log, keeping their cursors. Returns how many were new.

        They must start the session, or continue its log. Those that it has already are skipped.
        """
        checked = []
        for event in listed(events, "events"):
            if not isinstance(event, Event):
                raise wrong_type("events", "events, as from Event.from_dict()", event)
            checked.append(Event.from_dict(event.to_dict() | {"session_id": self.id}))
        await self._check_same_log(checked)
        return await self._write(_continue_log, checked)

    async def _check_same_log(self, events: Sequence[Event]) -> None:
        """Refuse a copy that has gone its own way since it was made."""
        seq = (await self._core.current(self.id)).seq
        for event in [event for event in events if event.seq <= seq][-1:]:
            if await self.history(event.seq - 1, 1) != [event]:
                raise ConflictError(f"session {self.id!r} has another event at seq {event.seq}")

    def __repr__(self) -> str:
        return f"<Session {self.id!r}>"


def _start_fork(state: AppState, parent: ImmutableState, events: list[Event]) -> None:
    if state.seq:
        raise ConflictError(f"session {state.session_id!r} exists; fork to a new id")
    session_id, log_id = state.session_id, state._root.log_id
    state._root = attrs.evolve(parent._root, session_id=session_id, log_id=log_id)
    state._events += [event.replace(session_id=session_id, log_id=log_id) for event in events]
    turns.recover(state)
    for record in state.open_calls:
        if record.status == "allowed":  # The approval was for the parent's call.
            state._emit(ToolStatusChanged, record.call, "asking")
    state.set_metadata(forked_from={"session_id": parent.session_id, "seq": parent.seq})


def _continue_log(state: AppState, events: list[Event]) -> int:
    root = state._root
    for event in events:
        if root.seq and event.log_id != root.log_id:
            raise ConflictError(
                f"session {root.session_id!r} has a log of its own; restore to a new id"
            )
        if not event.log_id:
            raise InvalidValueError("events of a bare AppState have no log to be restored to")
        if event.seq > root.seq:
            fold_next(root, event)
            state._events.append(event)
    return len(state._events)
