"""Feeding any stream, sync or async, into a reply."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import anyio
import anyio.to_thread
from anyio.lowlevel import checkpoint

from statebus import Message, Reply, ToolUseBlock, Turn
from statebus.errors import InvalidValueError, StreamError
from statebus.formats._wire import as_object, located

Stream = Iterable[Any] | AsyncIterable[Any]

_END = object()
#: Seconds that a stream gets to end, and to close, once the reply is stored.
_GRACE = 1.0


class Recorder(ABC):
    """Turns one provider's events into calls on a reply."""

    provider: ClassVar[str]

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        #: The response is whole.
        self.finished = False

    def wants_more(self) -> bool:
        return not self.finished

    def unwrap(self, event: Any) -> Any:
        return event

    @abstractmethod
    async def feed(self, event: Mapping[str, Any]) -> None: ...


async def record_with(kind: type[Recorder], turn: Turn, stream: Stream, id: str | None) -> Message:
    if not isinstance(turn, Turn):
        raise InvalidValueError(
            f"turn: expected a Turn, from `async with session.turn()`, got {type(turn).__name__}"
        )
    source = _source(stream)
    try:
        async with turn.reply(provider=kind.provider, id=id) as reply:
            await _feed(kind(reply), source)
        if hasattr(stream, "response"):
            # An SDK reuses its connection only if the body was read to the end.
            with anyio.move_on_after(_GRACE), suppress(Exception):
                await source.next()
    finally:
        with anyio.move_on_after(_GRACE, shield=True), suppress(Exception):
            await source.close()
    return reply.message


async def _feed(recorder: Recorder, source: "_Async | _Sync") -> None:
    count = 0
    while recorder.wants_more():
        try:
            event = await source.next()
        except Exception as error:
            raise broken(f"failed with {type(error).__name__}: {error}") from error
        if event is _END:
            break
        with located(f"event {count} of the stream"):
            await recorder.feed(as_object(recorder.unwrap(event), "an event"))
        count += 1
    if not recorder.finished:
        raise broken(f"ended after {count} events, before the response was complete")


def broken(what: str) -> StreamError:
    return StreamError(f"the stream {what}. What arrived is kept; send the request again")


def reported(error: object) -> StreamError:
    if isinstance(error, Mapping):
        name = error.get("code") or error.get("type") or "error"
        error = f"{name}: {error.get('message')}"
    return broken(f"reported {error!s:.1000}".rstrip("."))


def cut_off(call: ToolUseBlock) -> ToolUseBlock:
    """Mark a call that the model never finished, so that it is not run with what came so far."""
    return call.replace(input={}, input_error="the reply ended before the arguments were complete")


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

    async def next(self) -> Any:
        # A stream that never waits must still let a cancellation in.
        await checkpoint()
        return await anext(self.events, _END)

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
            await checkpoint()
            return next(self.events, _END)
        return await _in_thread(self._next)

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
            await _in_thread(self._close)

    def _close(self) -> None:
        for owner in _owners(self.events, self.stream):
            with suppress(Exception):
                owner.close()


def _owners(events: object, stream: object) -> list[Any]:
    return [stream] if events is stream else [events, stream]


async def _in_thread(function: Any) -> Any:
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)
