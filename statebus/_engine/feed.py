"""Following a session: its events, or a value computed from its state."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import ClassVar, Generic, Self, TypeVar

import attrs

from statebus._cursors import resume_point
from statebus._engine.core import Core
from statebus._engine.delivery.feeds import Follower
from statebus._engine.runtime.retry import retry_while_unavailable
from statebus._engine.storage.reader import ABSENT, Position
from statebus._model.values import check_flag, wrong_type
from statebus._state.state import ImmutableState
from statebus.errors import MisuseError
from statebus.events import ContentErased, Event, RecordStored

T = TypeVar("T")


@attrs.frozen
class Snapshot:
    """The first item of a feed that has no position to resume from, or the one after an erasure."""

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

    def __init__(
        self, core: Core, session_id: str, after: str | int | None, recover: bool = False
    ) -> None:
        if not (after is None or isinstance(after, str) or type(after) is int):
            raise wrong_type("after", "a cursor or a seq", after)
        self._core = core
        self._session_id = session_id
        self._after = after
        self._recover = check_flag(recover, "recover")
        self._stack = ExitStack()
        self._follower: Follower | None = None
        self._unread: list[Event | Snapshot] = []
        self._ended = False
        #: Erasures up to this seq came before all that the reader has.
        self._clean_until = 0
        #: Where the snapshot is that the reader gets next, if it gets one.
        self._snapshot_due: Position | None = None

    async def __aenter__(self) -> Self:
        core = self._core
        core.lifetime.check()
        if self._follower is not None or self._ended:
            raise MisuseError("a feed is entered once; call follow() again")
        at, head = await self._resume_point()
        self._clean_until = head if at is not None and not at.seq else 0
        if at is None:
            root, at = await core.current_at(self._session_id)
            state = core.frozen(root)
            self._unread.append(Snapshot(state, state.seq, state.cursor))
            self._snapshot_due = at
        self._follower = Follower(
            self._session_id, at, head, core.reader, core.heads, core.lifetime
        )
        self._stack.callback(self._follower.close)
        if self._recover:
            self._stack.enter_context(core.reaper.watch_followed(self._session_id))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._ended = True
        self._unread.clear()
        self._stack.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event | Snapshot:
        if self._follower is None:
            raise MisuseError("enter the feed first: `async with session.follow() as feed`")
        while not self._unread or self._follower.notice_erasure():
            self._put_back(self._follower)  # What was read ahead may hold the erased text.
            if self._snapshot_due is not None and not self._ended and self._core.lifetime.open:
                self._unread.append(await self._snapshot_at(self._snapshot_due))
            elif events := await self._follower.next_events():
                self._unread += reversed(events)
            else:
                raise StopAsyncIteration
        item, self._snapshot_due = self._unread.pop(), None
        if type(item) is ContentErased and item.seq > self._clean_until:
            self._snapshot_due = Position(item.log_id, item.seq)
            self._put_back(self._follower)
        return item.replace(value=None) if type(item) is RecordStored else item

    def _put_back(self, follower: Follower) -> None:
        """Forget what is unread, so that it is read again."""
        if self._unread and not isinstance(first := self._unread[-1], Snapshot):
            follower.go_back(first)
        self._unread.clear()

    async def _snapshot_at(self, at: Position) -> Snapshot:
        core = self._core
        root = await retry_while_unavailable(core.current, self._session_id)
        if (root.log_id, root.seq) != at[:2]:
            root = await retry_while_unavailable(core.reader.past, self._session_id, at)
        state = core.frozen(root)
        return Snapshot(state, state.seq, state.cursor)

    async def _resume_point(self) -> tuple[Position | None, int]:
        """Return the position that ``after`` names if the log can go on from there, and its end."""
        if self._after is None:
            return None, 0
        heads = await self._core.store.heads([self._session_id])
        head = heads.get(self._session_id, ABSENT)
        seq = resume_point(self._after, head.log_id, head.seq)
        return (None if seq is None else Position(head.log_id, seq)), head.seq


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
            if isinstance(item, ContentErased):
                continue  # A snapshot follows.
            is_first = not hasattr(self, "_state")
            if isinstance(item, Snapshot):
                self._state: ImmutableState = item.state
            else:
                self._state = self._state.apply(item)
            value = self._select(self._state)
            if is_first or _differ(value, self._value):
                self._value: T = value
                return value


def _differ(new: object, old: object) -> bool:
    return new is not old and (type(new) is not type(old) or new != old)
