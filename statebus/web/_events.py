"""A session's event stream.

All who watch one session with the same `Show` share a channel, which folds and encodes each event
once and keeps the latest frames. A viewer has only a position. One that is further back than the
channel remembers, because it is resuming or slow, reads the log until it has caught up.

An erasure makes the channel forget its frames, and whoever is behind it gets a snapshot. That takes
the place of the event, so no client can be past an erasure and still hold what it erased.
"""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio
import anyio.lowlevel
from starlette.requests import Request
from starlette.responses import Response

from statebus import ImmutableState, Session, Snapshot, StateBus
from statebus._cursors import parse_cursor, resume_point
from statebus.errors import CorruptLogError, NotFoundError, SessionDeleted, StoreError
from statebus.events import ContentErased, Event
from statebus.web._http import (
    check_flag,
    check_function,
    check_positive,
    check_show,
    logger,
    says_yes,
)
from statebus.web._show import Show, hidden_event, repeats_hidden, shown_event
from statebus.web._sse import CHUNK, HEARTBEAT, RETRY, SEND_TIMEOUT, Stream, Write, frame
from statebus.web._view import patch, view

_KEEP_FRAMES = 1024
_KEEP_BYTES = 2**20
_REPLAY_PAGE = 128

_CHANNELS: dict[tuple[StateBus, str, Show, bool], "_Channel"] = {}


def event_stream(
    request: Request,
    bus: StateBus,
    session_id: str,
    *,
    show: Show | None = None,
    recover: bool = True,
    heartbeat: float = HEARTBEAT,
    send_timeout: float = SEND_TIMEOUT,
    is_allowed: Callable[[], bool | Awaitable[bool]] | None = None,
) -> Response:
    """Return the response of ``GET /sessions/{id}/events``, for a route of your own.

    The route decides who may read. A silent stream gets a comment every ``heartbeat`` seconds, and
    a client that takes nothing for ``send_timeout`` seconds is dropped. With ``recover``, a turn
    whose process has died is ended. ``is_allowed()``, plain or async, is asked every ``heartbeat``
    seconds, and a false answer ends the stream.
    """
    # A browser that reconnects sends the header along with the URL that it first opened.
    after = request.headers.get("last-event-id") or request.query_params.get("after", "")
    check_function(is_allowed, "is_allowed")
    show, recover = check_show(show), check_flag(recover, "recover")
    return Stream(
        functools.partial(_watch, bus, session_id, show, recover, after),
        check_positive(heartbeat, "heartbeat"),
        check_positive(send_timeout, "send_timeout"),
        is_allowed=is_allowed and functools.partial(says_yes, is_allowed),
    )


def _log_of(cursor: str) -> str:
    return parse_cursor(cursor)[0]


def _step(state: ImmutableState, event: Event, show: Show) -> tuple[ImmutableState, bytes]:
    after = state.apply(event)
    data = hidden_event(event) if repeats_hidden(event, after, show) else shown_event(event, show)
    if "." not in event.type:  # A plugin's event changes nothing, and may have such a field.
        data["patch"] = patch(state, after, event, show)
    return after, frame(data, event.cursor)


class _Channel:
    """``frames`` are those of the events after seq ``base``, up to ``seq``.

    ``erased_at`` is the seq of the latest erasure that the channel or a viewer has come across.
    """

    def __init__(self, session: Session, state: ImmutableState, show: Show, recover: bool) -> None:
        self.session = session
        self.recover = recover
        self.show = show
        self.state = state
        self.base = self.seq = state.seq
        self.frames: list[bytes] = []
        self.viewers = self.erased_at = 0
        self.ended = self.diverged = False
        self.moved = asyncio.Event()  # anyio's makes each waiter allocate more, for each event.
        self.scope = anyio.CancelScope()
        self._size = 0
        self._snapshot = ("", b"")
        self._chunk = (-1, -1, -1, b"")

    async def run(self) -> None:
        try:
            with self.scope:
                async with self.session.follow(self.state.cursor, recover=self.recover) as feed:
                    async for event in feed:
                        if isinstance(event, ContentErased):
                            await self._start_again(event)
                        elif not isinstance(event, Snapshot):
                            self._add(event)
                        elif event.cursor != self.state.cursor:
                            break
                        if not event.seq % _REPLAY_PAGE:
                            await anyio.lowlevel.checkpoint()
        except (SessionDeleted, NotFoundError):
            pass  # Clients reconnect, and get a snapshot of whatever is there by then.
        except StoreError as error:
            logger.warning("cannot follow session %r: %s", self.session.id, error)
            self.diverged, self._snapshot = isinstance(error, CorruptLogError), ("", b"")
        finally:
            self.ended = True
            self.moved.set()

    def _add(self, event: Event) -> None:
        self.state, data = _step(self.state, event, self.show)
        self.seq = event.seq
        self.frames.append(data)
        self._size += len(data)
        self._snapshot = ("", b"")
        while len(self.frames) > _KEEP_FRAMES or (self._size > _KEEP_BYTES and self.frames[16:]):
            self._size -= len(self.frames.pop(0))
            self.base += 1
        self._wake()

    async def _start_again(self, erasure: Event) -> None:
        """The feed's own snapshot is not enough: one that began at seq 0 may give none."""
        self.frames, self._size, self.base = [], 0, self.seq
        self._snapshot, self._chunk = ("", b""), (-1, -1, -1, b"")
        self.erased_at = erasure.seq
        state = await self.session.snapshot(erasure.seq)
        if state.cursor != erasure.cursor:
            raise SessionDeleted(f"session {self.session.id!r} was deleted")
        self.state = state
        self.base = self.seq = state.seq
        self._wake()

    def _wake(self) -> None:
        self.moved.set()
        self.moved = asyncio.Event()

    def snapshot(self, state: ImmutableState) -> bytes:
        if self._snapshot[0] != state.cursor:
            data = {"type": "snapshot", "seq": state.seq, "state": view(state, self.show)}
            self._snapshot = state.cursor, RETRY + frame(data, state.cursor)
        return self._snapshot[1]

    def after(self, seq: int) -> tuple[int, bytes]:
        """Return the next frames as one write, and the seq of the last of them."""
        if self._chunk[0] != seq or self._chunk[1] != self.seq:
            start = end = seq - self.base
            size = 0
            while end < len(self.frames) and size < CHUNK:
                size += len(self.frames[end])
                end += 1
            self._chunk = seq, self.seq, self.base + end, b"".join(self.frames[start:end])
        return self._chunk[2:]


@contextmanager
def _join(bus: StateBus, state: ImmutableState, show: Show, recover: bool) -> Iterator[_Channel]:
    key = (bus, state.session_id, show, recover)
    channel = _CHANNELS.get(key)
    if channel is None or channel.ended or _log_of(channel.state.cursor) != _log_of(state.cursor):
        channel = _Channel(bus.session(state.session_id), state, show, recover)
        bus.spawn(channel.run)
        _CHANNELS[key] = channel
    channel.viewers += 1
    try:
        yield channel
    finally:
        channel.viewers -= 1
        if not channel.viewers:
            channel.scope.cancel()
            if _CHANNELS.get(key) is channel:
                del _CHANNELS[key]


async def _watch(
    bus: StateBus, session_id: str, show: Show, recover: bool, after: str, write: Write
) -> None:
    state = await bus.session(session_id).snapshot()
    with _join(bus, state, show, recover) as channel:
        position = int(after) if re.fullmatch("[0-9]{1,18}", after) else after
        seq = resume_point(position, *parse_cursor(state.cursor))
        if seq is None:
            seq = state.seq
            await write(channel.snapshot(state))
        else:
            await write(RETRY + b"\n")
        head = state.seq
        del state  # A connection can last for days, and must not keep an old state alive.
        while True:
            # Until the channel is this far, what it holds may have been erased by another process.
            is_current = channel.seq >= max(head, channel.erased_at)
            if is_current and seq < channel.erased_at:
                seq = channel.seq
                await write(channel.snapshot(channel.state))
            elif is_current and seq < channel.base:
                seq = await _replay(channel, seq, write)
            elif is_current and seq < channel.seq:
                seq, data = channel.after(seq)
                await write(data)
            elif channel.ended:
                if channel.diverged:
                    # The store may have lost events that the viewer has, and used their seqs again.
                    await write(channel.snapshot(await _what_is_left(channel.session)))
                return
            else:
                await channel.moved.wait()


async def _what_is_left(session: Session) -> ImmutableState:
    with suppress(CorruptLogError):  # The first read to meet lost writes raises.
        return await session.snapshot()
    return await session.snapshot()


async def _replay(channel: _Channel, seq: int, write: Write) -> int:
    session = channel.session
    state = await session.snapshot(seq)
    while state.seq < channel.base:
        events = await session.history(state.seq, min(_REPLAY_PAGE, channel.base - state.seq))
        if not events or _log_of(events[0].cursor) != _log_of(channel.state.cursor):
            raise SessionDeleted(f"session {session.id!r} was deleted")
        chunk = bytearray()
        for event in events:
            if isinstance(event, ContentErased):
                channel.erased_at = max(channel.erased_at, event.seq)
            if seq < channel.erased_at:
                return seq
            state, data = _step(state, event, channel.show)
            chunk += data
            if len(chunk) >= CHUNK or event is events[-1]:
                await write(bytes(chunk))
                chunk.clear()
        await anyio.lowlevel.checkpoint()
    return state.seq
