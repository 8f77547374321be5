"""Following a session: its events, or a value computed from its state."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import ClassVar, Generic, Self, TypeVar

import attrs

from statebus._engine.core import Core
from statebus._engine.tails import Tail
from statebus._engine.tasks import patiently
from statebus._model.event import parse_cursor
from statebus._model.values import wrong_type
from statebus._state.state import ImmutableState, frozen
from statebus.errors import InvalidValueError, MisuseError
from statebus.events import Event
from statebus.stores import Head

T = TypeVar("T")


@attrs.frozen
class Snapshot:
    """The first item of a feed that has no position to resume from."""

    type: ClassVar[str] = "snapshot"
    state: ImmutableState
    seq: int
    cursor: str

    @property
    def session_id(self) -> str:
        return self.state.session_id


class Feed:
    """A session's events in order, each once, until the bus closes.

    Waiting for the next one may be cancelled, and loses nothing.
    """

    def __init__(self, core: Core, session_id: str, after: str | int | None) -> None:
        if not (after is None or isinstance(after, str) or type(after) is int):
            raise wrong_type("after", "a cursor or a seq", after)
        self._core = core
        self._session_id = session_id
        self._after = after
        self._stack = ExitStack()
        self._tail: Tail | None = None
        self._unread: list[Event | Snapshot] = []
        self._ended = self._waiting = False

    async def __aenter__(self) -> Self:
        core = self._core
        core.check()
        if self._tail is not None or self._ended:
            raise MisuseError("a feed is entered once; call follow() again")
        at = await self._resume_point()
        if at is None:
            state = frozen(await core.current(self._session_id), core.options.count_tokens)
            self._unread.append(Snapshot(state, state.seq, state.cursor))
            at = Head(*parse_cursor(state.cursor))
        self._at = at
        self._tail = self._stack.enter_context(core.tails.hold(self._session_id))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._ended = True
        self._unread.clear()
        self._stack.close()
        if self._waiting and self._tail is not None:
            self._tail.moved.ring()  # Another task still waits for the next item.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event | Snapshot:
        core, tail = self._core, self._tail
        if tail is None:
            raise MisuseError("enter the feed first: `async with session.follow() as feed`")
        while not self._unread:
            if self._ended or not core.open:
                raise StopAsyncIteration
            core.check()
            moved = tail.moved.next()
            events = tail.after(self._at)
            if not events and not tail.has_nothing_after(self._at):
                _, events = await patiently(self._read)
            if events:
                self._at = Head(events[-1].log_id, events[-1].seq)
                self._unread += reversed(events)
            elif core.closing:
                raise StopAsyncIteration
            elif not self._ended:
                self._waiting = True
                try:
                    await moved.wait()
                finally:
                    self._waiting = False
        return self._unread.pop()

    async def _read(self) -> tuple[Head, list[Event]]:
        if not self._core.open:
            return self._at, []
        return await self._core.log.read(self._session_id, self._at)

    async def _resume_point(self) -> Head | None:
        """Return the position that ``after`` names, if the log can go on from there."""
        after = self._after
        if after is None:
            return None
        try:
            log_id, seq = (None, after) if isinstance(after, int) else parse_cursor(after)
        except InvalidValueError:
            return None
        heads = await self._core.store.heads([self._session_id])
        head = heads.get(self._session_id, Head("", 0))
        fits = log_id in (None, head.log_id) or (log_id, seq) == ("", 0)
        return Head(head.log_id, seq) if fits and 0 <= seq <= head.seq else None


class Watch(Generic[T]):
    """A value computed from the state: as it is now, and then each time that it changes."""

    def __init__(self, feed: Feed, select: Callable[[ImmutableState], T]) -> None:
        self._feed = feed
        self._select = select

    async def __aenter__(self) -> Self:
        await self._feed.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._feed.__aexit__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while True:
            item = await anext(self._feed)
            if isinstance(item, Snapshot):
                self._state: ImmutableState = item.state
            else:
                self._state = self._state.apply(item)
            value = self._select(self._state)
            if isinstance(item, Snapshot) or _differ(value, self._value):
                self._value: T = value
                return value


def _differ(new: object, old: object) -> bool:
    return new is not old and (type(new) is not type(old) or new != old)
