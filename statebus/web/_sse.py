"""A response of server-sent events, with heartbeats and a deadline for the client to read."""

import time
from collections.abc import Awaitable, Callable, Iterable

import anyio
import anyio.lowlevel
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from statebus.errors import NotFoundError, SessionDeleted, StateBusError
from statebus.values import dump_json
from statebus.web._http import PRIVATE, error_response, logger
from statebus.web._server import hang_up, until_shutdown

HEARTBEAT = 15.0
SEND_TIMEOUT = 30.0
CHUNK = 2**16
RETRY = b"retry: 1000\n"
_GOODBYE = 0.25
#: JSON allows these in a string, but clients that use Python's `splitlines` end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

Write = Callable[[bytes], Awaitable[None]]
IsAllowed = Callable[[], Awaitable[bool]]


def frame(data: object, id: str | None = None) -> bytes:
    text = dump_json(data)
    if not text.isascii():
        text = text.translate(_LINE_BREAKS)
    return (f"data: {text}\n\n" if id is None else f"id: {id}\ndata: {text}\n\n").encode()


def frames(items: Iterable[object]) -> bytes:
    return b"".join(map(frame, items))


class Stream(Response):
    """Sends what ``produce(write)`` writes, until it returns, the client goes or the server stops.

    The status is sent with the first write, so a failure before that is an ordinary error response.
    ``if_cut_off()`` is sent last if ``produce`` did not get to its end. ``is_allowed`` is asked
    once in each heartbeat, and the stream is cut off unless it says yes.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        produce: Callable[[Write], Awaitable[None]],
        heartbeat: float,
        send_timeout: float,
        if_cut_off: Callable[[], bytes] = bytes,
        is_allowed: IsAllowed | None = None,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(PRIVATE | {"cache-control": "no-store, no-transform"})
        self.headers["x-accel-buffering"] = "no"
        self._produce = produce
        self._if_cut_off = if_cut_off
        self._is_allowed = is_allowed
        self._heartbeat = heartbeat
        self._send_timeout = send_timeout
        self._started = self._writing = self._over = False
        #: When the latest piece was handed to the server.
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        failure: StateBusError | None = None
        try:
            async with until_shutdown(scope) as group:
                group.start_soon(self._mind, receive, group.cancel_scope)
                if self._is_allowed is not None:
                    group.start_soon(self._reauthorize, self._is_allowed, group.cancel_scope)
                failure = await self._run()
        except OSError:  # How servers that follow ASGI 2.4 say that the client has gone.
            self._over = True
        if not self._over and not self._started:
            await error_response(failure)(scope, receive, send)
        elif not self._over:
            # In the middle of a write nothing more can be said, and a clean end would mislead.
            if not self._writing:
                with anyio.move_on_after(_GOODBYE):
                    await self._end(self._if_cut_off())
            await hang_up(scope, receive, only_if_stuck=self._over)
        if self.background is not None:
            await self.background()

    async def _run(self) -> StateBusError | None:
        """Return the failure that kept the stream from starting, if any."""
        try:
            await self._produce(self._write)
        except StateBusError as error:
            if not self._started:
                return error
            if not isinstance(error, SessionDeleted | NotFoundError):
                logger.warning("an event stream ended early: %s", error)
            await self._end(self._if_cut_off())
        else:
            await self._end(b"")
        return None

    async def _write(self, data: bytes) -> None:
        self._writing, self._last_sent = True, time.monotonic()
        if not self._started:
            self._started = True
            start = {"status": self.status_code, "headers": self.raw_headers}
            await self._send({"type": "http.response.start", **start})
        # In pieces, so that a slow client is seen to progress and a stalled one holds little.
        for at in range(0, len(data), CHUNK):
            self._last_sent = time.monotonic()
            body = data[at : at + CHUNK]
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        self._writing = False

    async def _end(self, data: bytes) -> None:
        self._writing, self._last_sent = True, time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": False})
        self._over = True

    async def _mind(self, receive: Receive, scope: anyio.CancelScope) -> None:
        """Keep the time here, because a timer around each write would cost more than the write."""
        while not self._over:
            limit = self._send_timeout if self._writing else self._heartbeat
            left = self._last_sent + limit - time.monotonic()
            if left <= 0 and (self._writing or not await self._beat()):
                break
            # Short enough for either deadline, since a write may begin or end meanwhile.
            pause = min(self._heartbeat, self._send_timeout)
            with anyio.move_on_after(min(left, pause) if left > 0 else pause):
                while (await receive())["type"] != "http.disconnect":
                    await anyio.lowlevel.checkpoint()
                self._over = True
        scope.cancel()

    async def _reauthorize(self, is_allowed: IsAllowed, scope: anyio.CancelScope) -> None:
        """A check that raises or hangs ends the stream too. The client then connects again."""
        try:
            while True:
                await anyio.sleep(self._heartbeat)
                with anyio.fail_after(max(self._send_timeout, self._heartbeat)):
                    if not await is_allowed():
                        break
        except HTTPException:
            pass
        except Exception as error:
            logger.warning("a stream could not be authorised again: %r", error)
        scope.cancel()

    async def _beat(self) -> bool:
        """Send a comment if the stream has begun, and say whether the client is still reading."""
        self._last_sent = time.monotonic()
        if not self._started:
            return True
        with anyio.move_on_after(self._send_timeout) as deadline:
            await self._send({"type": "http.response.body", "body": b":\n\n", "more_body": True})
        return not deadline.cancelled_caught
