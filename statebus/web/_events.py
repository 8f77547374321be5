"""A session's event stream.

All who watch one session with the same `Show` share a channel, which folds and encodes each event
once and keeps the latest frames. A viewer has only a position. One that is further back than the
channel remembers, because it is resuming or slow, reads the log until it has caught up.
"""

import asyncio
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import anyio.lowlevel
from starlette.requests import Request
from starlette.responses import Response

from statebus import ImmutableState, Session, Snapshot, StateBus
from statebus.errors import SessionDeleted, StoreError
from statebus.events import Event
from statebus.web._http import check_positive, check_show, logger
from statebus.web._show import Show, shown_event
from statebus.web._sse import CHUNK, HEARTBEAT, SEND_TIMEOUT, Stream, Write, frame
from statebus.web._view import patch, view

_KEEP_FRAMES = 1024
_KEEP_BYTES = 2**20
_REPLAY_PAGE = 128
_RETRY = b"retry: 1000\n"
_POSITION = re.compile(r"(?:.*\.)?([0-9]{1,18})")
_CHANNELS: dict[tuple[StateBus, str, Show], "_Channel"] = {}


def event_stream(
    request: Request,
    bus: StateBus,
    session_id: str,
    *,
    show: Show | None = None,
    heartbeat: float = HEARTBEAT,
    send_timeout: float = SEND_TIMEOUT,
) -> Response:
    """Return the response of ``GET /sessions/{id}/events``, for a route of your own.

    The route decides who may read. A silent stream gets a comment every ``heartbeat`` seconds, and
    a client that takes nothing for ``send_timeout`` seconds is dropped.
    """
    # A browser that reconnects sends the header along with the URL that it first opened.
    after = request.headers.get("last-event-id") or request.query_params.get("after", "")
    return Stream(
        functools.partial(_watch, bus, session_id, check_show(show), after),
        check_positive(heartbeat, "heartbeat"),
        check_positive(send_timeout, "send_timeout"),
    )


def _log_of(cursor: str) -> str:
    return cursor.rpartition(".")[0]


def _step(state: ImmutableState, event: Event, show: Show) -> tuple[ImmutableState, bytes]:
    after = state.apply(event)
    data = shown_event(event, show)
    if "." not in event.type:  # A plugin's event changes nothing, and may have such a field.
        data["patch"] = patch(state, after, event, show)
    return after, frame(data, event.cursor)


class _Channel:
    """``frames`` are those of the events after seq ``base``, up to ``seq``."""

    def __init__(self, session: Session, state: ImmutableState, show: Show) -> None:
        self.session = session
        self.show = show
        self.state = state
        self.base = self.seq = state.seq
        self.frames: list[bytes] = []
        self.viewers = 0
        self.ended = False
        self.moved = asyncio.Event()  # anyio's makes each waiter allocate more, for each event.
        self.scope = anyio.CancelScope()
        self._size = 0
        self._snapshot = ("", b"")
        self._chunk = (-1, -1, -1, b"")

    async def run(self) -> None:
        try:
            with self.scope:
                async with self.session.follow(self.state.cursor) as feed:
                    async for event in feed:
                        if isinstance(event, Snapshot):
                            break
                        self._add(event)
                        if not event.seq % _REPLAY_PAGE:
                            await anyio.lowlevel.checkpoint()
        except SessionDeleted:
            pass  # Clients reconnect, and get a snapshot of whatever is there by then.
        except StoreError as error:
            logger.warning("cannot follow session %r: %s", self.session.id, error)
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
        self.moved.set()
        self.moved = asyncio.Event()

    def snapshot(self, state: ImmutableState) -> bytes:
        if self._snapshot[0] != state.cursor:
            data = {"type": "snapshot", "seq": state.seq, "state": view(state, self.show)}
            self._snapshot = state.cursor, _RETRY + frame(data, state.cursor)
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
def _join(bus: StateBus, state: ImmutableState, show: Show) -> Iterator[_Channel]:
    key = (bus, state.session_id, show)
    channel = _CHANNELS.get(key)
    if channel is None or channel.ended or _log_of(channel.state.cursor) != _log_of(state.cursor):
        channel = _Channel(bus.session(state.session_id), state, show)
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


def _resume_point(after: str, state: ImmutableState) -> int | None:
    """Return the seq that a cursor or a seq names, if the log of ``state`` has it."""
    found = _POSITION.fullmatch(after)
    if found is None or int(found[1]) > state.seq:
        return None
    fits = "." not in after or after == ".0" or _log_of(after) == _log_of(state.cursor)
    return int(found[1]) if fits else None


async def _watch(bus: StateBus, session_id: str, show: Show, after: str, write: Write) -> None:
    state = await bus.session(session_id).snapshot()
    with _join(bus, state, show) as channel:
        seq = _resume_point(after, state)
        if seq is None:
            seq = state.seq
            await write(channel.snapshot(state))
        else:
            await write(_RETRY + b"\n")
        del state  # A connection can last for days, and must not keep an old state alive.
        while True:
            if seq < channel.base:
                seq = await _replay(channel, seq, write)
            elif seq < channel.seq:
                seq, data = channel.after(seq)
                await write(data)
            elif channel.ended:
                return
            else:
                await channel.moved.wait()


async def _replay(channel: _Channel, seq: int, write: Write) -> int:
    session = channel.session
    state = await session.snapshot(seq)
    while state.seq < channel.base:
        events = await session.history(state.seq, min(_REPLAY_PAGE, channel.base - state.seq))
        if not events or _log_of(events[0].cursor) != _log_of(channel.state.cursor):
            raise SessionDeleted(f"session {session.id!r} was deleted")
        chunk = bytearray()
        for event in events:
            state, data = _step(state, event, channel.show)
            chunk += data
            if len(chunk) >= CHUNK or event is events[-1]:
                await write(bytes(chunk))
                chunk.clear()
        await anyio.lowlevel.checkpoint()
    return state.seq
