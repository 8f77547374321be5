"""Feeding any stream, sync or async, into a reply."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import anyio
from anyio.lowlevel import checkpoint

from statebus import Message, Reply, Turn, Usage
from statebus._threads import call_in_thread
from statebus.errors import InvalidValueError, StreamError
from statebus.formats._calls import DISCARDED, discarded
from statebus.formats._wire import BAD_SHAPE, as_object, located

Stream = Iterable[Any] | AsyncIterable[Any]

logger = logging.getLogger("statebus")

_END = object()
#: Seconds that a stream gets to end, and to close, once the reply is stored.
_GRACE = 1.0
#: Seconds that a stream may spend on events that have already arrived before it lets other tasks
#: run. If one event takes twice this long, the stream probably awaited it, so they have just run.
_BURST = 0.001
#: A slow stream may also block without awaiting. So it yields at least this often, in seconds.
_BETWEEN_YIELDS = 0.4


class Recorder(ABC):
    """Turns one provider's events into calls on a reply."""

    provider: ClassVar[str]
    #: What to add to the error for a stream that ends too soon.
    hint: ClassVar[str] = ""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        #: The response is whole.
        self.finished = False
        #: The provider's code for the error that ended the stream, if it gave one.
        self.error_code: object = None

    def wants_more(self) -> bool:
        return not self.finished

    def unwrap(self, event: Any) -> Any:
        return event

    @abstractmethod
    async def feed(self, event: Mapping[str, Any]) -> None: ...

    async def end(self, *, whole: bool) -> None:  # noqa: B027
        """Store what had to wait for the last event. ``whole`` is false if the stream failed."""

    async def discard(self, parts: Iterable[Hashable], reason: str) -> None:
        """Take back the calls in these parts. A cancellation cannot leave some of them standing."""
        with anyio.CancelScope(shield=True):
            for part in parts:
                if (call := self.reply.current(part)) and call.type != DISCARDED:
                    await self.reply.block(discarded(call, reason), part=part)

    async def count(self, usage: object) -> None:
        """Set the usage. One that cannot be counted is no reason to lose the reply."""
        try:
            counted = Usage.from_provider(usage)
        except InvalidValueError as error:
            logger.warning("reply %r is stored without this usage: %s", self.reply.id, error)
        else:
            await self.reply.usage(counted)


async def record_with(
    recorder: type[Recorder], turn: Turn, stream: Stream, id: str | None = None, **options: Any
) -> Message:
    """Stream one response into a reply of ``turn``, and return its message.

    One of the class ``recorder`` is made with the reply and ``options``, and is fed each event.
    ``stream`` is sync or async, and is closed at the end. If it breaks off, what arrived is stored
    as interrupted and `StreamError` is raised. ``id`` is the id to give the message.
    """
    if not isinstance(turn, Turn):
        raise InvalidValueError(
            f"turn: expected a Turn, from `async with session.turn()`, got {type(turn).__name__}"
        )
    source = _source(stream)
    try:
        async with turn.reply(provider=recorder.provider, id=id, buffered=True) as reply:
            await _feed(recorder(reply, **options), source)
        if hasattr(stream, "response"):
            # An SDK reuses its connection only if the body was read to the end.
            with anyio.move_on_after(_GRACE), suppress(Exception):
                await source.next()
    finally:
        with anyio.move_on_after(_GRACE, shield=True), suppress(Exception):
            await source.close()
    return reply.message


async def _feed(recorder: Recorder, source: "_Async | _Sync") -> None:
    try:
        count = await _feed_events(recorder, source)
    except StreamError:
        with located("the stream"):
            await recorder.end(whole=False)
        raise
    with located("the stream"):
        await recorder.end(whole=True)
    if not recorder.finished:
        raise broken(f"ended after {count} events, before the response was complete{recorder.hint}")


async def _feed_events(recorder: Recorder, source: "_Async | _Sync") -> int:
    count, yielded, burst_began, last = 0, -math.inf, 0.0, 0.0
    while recorder.wants_more():
        now = time.monotonic()
        if now > last + 2 * _BURST:
            burst_began = now
        if now > burst_began + _BURST or now > yielded + _BETWEEN_YIELDS:
            await checkpoint()
            now = yielded = burst_began = time.monotonic()
        last = now
        try:
            event = await source.next()
        except Exception as error:
            recorder.error_code = getattr(error, "code", None)
            raise broken(f"failed with {type(error).__name__}: {error}") from error
        if event is _END:
            break
        try:
            await recorder.feed(as_object(recorder.unwrap(event), "an event"))
        except BAD_SHAPE:
            with located(f"event {count} of the stream"):
                raise
        count += 1
    return count


def broken(what: str) -> StreamError:
    return StreamError(f"the stream {what}. What arrived is kept; send the request again")


def reported(error: object) -> StreamError:
    if isinstance(error, Mapping):
        name = error.get("code") or error.get("type") or "error"
        error = f"{name}: {error.get('message')}"
    return broken(f"reported {error!s:.1000}".rstrip("."))


def _source(stream: object) -> "_Async | _Sync":
    if isinstance(stream, AsyncIterable):
        return _Async(stream)
    is_one_value = isinstance(stream, str | bytes | Mapping) or hasattr(stream, "model_dump")
    if is_one_value or not isinstance(stream, Iterable):
        raise InvalidValueError(
            f"stream: expected an iterable of events, got {type(stream).__name__}. Ask with "
            "stream=True; await an async client's call, and enter a .stream() helper's with block",
            "stream",
        )
    return _Sync(stream)


class _Async:
    def __init__(self, stream: AsyncIterable[Any]) -> None:
        self.stream = stream
        self.events = aiter(stream)

    def next(self) -> Awaitable[Any]:
        return anext(self.events, _END)

    async def close(self) -> None:
        for owner in _owners(self.events, self.stream):
            if close := getattr(owner, "aclose", None) or getattr(owner, "close", None):
                await close()


class _Sync:
    """Reads in a thread, outside anyio's shared limit: a slow model must not starve the tools."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self.stream = stream
        self.events = iter(stream)
        self.closing = False

    async def next(self) -> Any:
        if isinstance(self.stream, list | tuple):
            return next(self.events, _END)
        return await call_in_thread(self._next)

    def _next(self) -> Any:
        try:
            return next(self.events, _END)
        finally:
            # A generator cannot be closed while it runs, so an abandoned read does it.
            if self.closing:
                self._close()

    async def close(self) -> None:
        self.closing = True
        if hasattr(self.stream, "close") or hasattr(self.events, "close"):
            await call_in_thread(self._close)

    def _close(self) -> None:
        for owner in _owners(self.events, self.stream):
            with suppress(Exception):
                owner.close()


def _owners(events: object, stream: object) -> list[Any]:
    return [stream] if events is stream else [events, stream]
