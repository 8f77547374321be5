"""The task in which an async run's graph runs, and the hand-over of its chunks to the caller."""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import anyio

from statebus.errors import ReentrantError

#: Seconds in which a stream that its reader has left is expected to be closed.
_CLOSING = 1.0


class Relay:
    """Runs a graph in a task of its own, so that Stop cancels the graph and not its caller."""

    _END = object()
    #: The relays of each session that have not ended. Each loop has its own.
    _open: ClassVar[dict[Hashable, list["Relay"]]] = {}

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Any] = asyncio.Queue()
        self._can_stop = self._is_cancelled = False
        self._reader: asyncio.Task[Any] | None = None
        self._closed = asyncio.Event()

    @classmethod
    def on_this_loop(cls, session: Hashable) -> list["Relay"]:
        try:
            return cls._open.get((asyncio.get_running_loop(), session), [])
        except RuntimeError:
            return []

    async def register(self, session: Hashable) -> None:
        """Refuse to wait for a run whose stream this very task has stopped reading."""
        self._key = self._loop, session
        for other in list(self.on_this_loop(session)):
            if other._reader is asyncio.current_task():
                # After a `break`, the loop closes the stream a moment later.
                with anyio.move_on_after(_CLOSING):
                    await other._closed.wait()
                if not (other._closed.is_set() or other._task.done()):
                    raise ReentrantError(
                        "a run inside the loop over another run of its thread would wait on it; "
                        "finish or close that stream first"
                    )

    def stop(self) -> None:
        with suppress(RuntimeError):  # The caller's loop has closed.
            self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self._can_stop:
            self._cancel()

    def _cancel(self) -> None:
        """A second cancellation would cut short the writes that the graph waits for as it ends."""
        if not self._is_cancelled:
            self._is_cancelled = True
            self._task.cancel()

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        self._can_stop = True
        try:
            yield
        finally:
            self._can_stop = False

    async def send(self, chunk: Any) -> None:
        """Return once the caller wants the next, as a ``yield`` would."""
        self._queue.put_nowait(chunk)
        await self._queue.join()

    def _end(self, task: object) -> None:
        self._open[self._key].remove(self)
        if not self._open[self._key]:
            del self._open[self._key]
        self._queue.put_nowait(self._END)

    async def receive(self, run: Callable[[], Any]) -> Any:
        task = self._task = asyncio.create_task(run())
        self._open.setdefault(self._key, []).append(self)
        task.add_done_callback(self._end)
        try:
            while (chunk := await self._queue.get()) is not self._END:
                self._reader = asyncio.current_task()
                yield chunk
                self._reader = None
                self._queue.task_done()
            task.result()
        finally:
            self._closed.set()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
            if not task.done():
                self._cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])
