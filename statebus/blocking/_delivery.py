"""Calling a handler off the event loop: on a worker thread, or on a UI's own."""

import asyncio
import contextvars
import functools
import inspect
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Self

import anyio

from statebus._threads import call_in_thread
from statebus.blocking._bridge import Loop
from statebus.errors import InvalidValueError, ReentrantError
from statebus.events import Event

Via = Callable[[Callable[[], None]], object]
OnError = Callable[[BaseException, Any], object]

#: Tk's ``after`` blocks while the UI's thread does, so it is waited for only this long.
_HAND_OVER = 0.05
_RETRY = 0.25
logger = logging.getLogger("statebus")


class Subscription:
    """Ends with `close`, from any thread, or with its ``with`` block."""

    def __init__(self, courier: "Courier", end: Callable[[], object]) -> None:
        self._courier = courier
        self._end = end

    def close(self) -> None:
        """No call of the handler begins after this, even for what is queued."""
        self._courier.close()
        self._courier.loop.soon(self._end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def check_plain(fn: Callable[..., object]) -> str:
    """Refuse all but a plain function, and return its name."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise InvalidValueError(f"statebus.blocking calls plain functions, not {fn!r:.80}")
    return getattr(fn, "__qualname__", type(fn).__qualname__)


def in_thread(fn: Callable[..., object]) -> Callable[..., Awaitable[None]]:
    """Return an async function of the same name that calls a plain one in a worker thread."""

    async def run(*args: object, **kwargs: object) -> None:
        await call_in_thread(functools.partial(fn, *args, **kwargs))

    run.__qualname__ = check_plain(fn)
    return run


class Couriers:
    """The deliveries that ``drain`` and ``close`` wait for, and where all failures go."""

    def __init__(self, loop: Loop, on_error: OnError | None) -> None:
        self.loop = loop
        self.open: set[Courier] = set()
        self.stopped = threading.Event()
        self._on_error = on_error

    def report(self, error: BaseException, item: object) -> None:
        try:
            if self._on_error is not None:
                self._on_error(error, item if isinstance(item, Event) else None)
                return
        except Exception:
            logger.exception("on_error failed")
        logger.error("a handler failed", exc_info=error)

    def held_up_by_me(self) -> list["Courier"]:
        """Return those that cannot deliver while the calling thread waits."""
        me = threading.current_thread()
        return [courier for courier in self.open.copy() if courier.ui_thread is me]

    def refuse_deadlock(self) -> None:
        if any(courier.is_stuck for courier in self.held_up_by_me()):
            raise ReentrantError(
                "drain() would wait for ever: a subscription's queue is full, and this is the "
                "thread that empties it; let the UI run, or drain from another thread"
            )


class Courier:
    """Takes items to one handler, in order. With ``via``, up to ``size`` wait for the UI."""

    def __init__(
        self, couriers: Couriers, handler: Callable[[Any], object], via: Via | None, size: int
    ) -> None:
        if via is not None and not callable(via):
            raise InvalidValueError(f"via: expected a function of a callback, got {via!r:.80}")
        self._on_worker = in_thread(self._handle)
        self.name = check_plain(handler)
        self.loop = couriers.loop
        #: The thread that subscribed, until the UI has shown which is its own.
        self.ui_thread = None if via is None else threading.current_thread()
        self._couriers = couriers
        self._handler = handler
        self._via = via
        self._size = size
        self._queue: deque[tuple[contextvars.Context, object]] = deque()
        self._lock = threading.Lock()
        self._room = asyncio.Event()
        self._closed = self._called = self._waiting = self._overflowing = False

    @property
    def is_stuck(self) -> bool:
        return self._waiting and len(self._queue) >= self._size

    def close(self) -> None:
        self._closed = True
        self._couriers.open.discard(self)
        self.overflow()

    def overflow(self) -> None:
        """From now on, drop what does not fit in the queue rather than wait."""
        self._overflowing = True
        self.loop.soon(self._room.set)

    async def offer(self, item: object) -> None:
        if self._via is None:
            return await self._on_worker(item)
        while len(self._queue) >= self._size and not self._overflowing:
            self._waiting = True
            self._room.clear()
            await self._room.wait()
            self._waiting = False
        if len(self._queue) >= self._size:
            self._size = 0  # Whatever came next would leave a gap.
            return None
        with self._lock:
            # The context ties what the handler writes to its event's log.
            self._queue.append((contextvars.copy_context(), item))
            already, self._called = self._called, True
        if not already:
            handed = asyncio.Event()
            self._call_ui(functools.partial(self.loop.soon, handed.set))
            with anyio.move_on_after(_HAND_OVER):
                await handed.wait()
        return None

    def _call_ui(self, done: Callable[[], None] = lambda: None) -> None:
        threading.Thread(target=self._hand_over, args=[done], daemon=True).start()

    def _hand_over(self, done: Callable[[], None]) -> None:
        """Keep trying, since a toolkit may refuse until its main loop has started."""
        reported = False
        while self._via is not None and not self._closed:
            try:
                self._via(self._empty_queue)
                break
            except Exception as error:
                if self._couriers.stopped.wait(_RETRY):
                    break
                if not (reported or self._closed):
                    self._couriers.report(error, None)
                reported = True
        done()

    def _empty_queue(self) -> None:
        """Handle what is there now. Later items wait for another call, so the UI can redraw."""
        self.ui_thread = threading.current_thread()
        try:
            for _ in range(len(self._queue)):
                context, item = self._queue.popleft()
                context.run(self._handle, item)
        finally:
            with self._lock:
                again = self._called = bool(self._queue)
            self.loop.soon(self._room.set)
            if again:
                self._call_ui()

    def _handle(self, item: object) -> None:
        try:
            if not self._closed:
                self._handler(item)
        except Exception as error:
            self._couriers.report(error, item)
