"""Connections to a database server, for both asyncio drivers.

Every request is one round trip with a deadline. It runs in a task that the pool owns, so a
cancelled caller neither waits for the server nor spoils a connection. At the deadline the caller
gets its error at once, but the task keeps its place in the pool until the request has been ended.

The drivers' own pools do not serve here: a writer must learn whether a failed request was ever
sent, and why a connection failed.
"""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

import anyio

from statebus.errors import (
    CommitUnknownError,
    InvalidValueError,
    MisuseError,
    SetupError,
    StateBusError,
    StoreError,
    StoreUnavailableError,
)
from statebus.stores._common import on_asyncio
from statebus.stores._url import ServerUrl

T = TypeVar("T")
#: Where the result of a request arrives, or its error. It is cancelled if the pool closes first.
Answer = asyncio.Future[T | StateBusError]


class Link(ABC):
    """One connection."""

    @abstractmethod
    async def is_stale(self) -> bool:
        """Say, without a round trip, whether the server has hung up."""

    @abstractmethod
    def sever(self) -> None:
        """Make the request that is under way fail now. A second call also cuts `close` short."""

    @abstractmethod
    async def close(self) -> None:
        """Disconnect. This waits only for the server to hear that a severed request has ended."""


L = TypeVar("L", bound=Link)


class Server(ABC, Generic[L]):
    """What a pool needs to know about a driver."""

    def __init__(self, url: ServerUrl, timeout: float) -> None:
        self.url = url
        self.timeout = timeout

    @abstractmethod
    async def connect(self) -> L: ...

    @abstractmethod
    def refusal(self, error: Exception) -> tuple[type[StoreError], str] | None:
        """Return an error class and advice if the server said no, or None if contact was lost."""


class _Lost(Exception):
    """Contact was lost after a request may have been sent."""


class Pool(Generic[L]):
    """Up to ``size`` connections, made when they are needed.

    A subscription lives on its connection, so ``reconnect=False`` makes its loss an error.
    """

    def __init__(self, server: Server[L], size: int, *, reconnect: bool = True) -> None:
        if not on_asyncio():
            raise SetupError(
                f"The driver for {server.url.scheme}:// runs on asyncio only. Run on asyncio, or "
                "use SQLite, which also runs on trio."
            )
        self._server = server
        self._reconnect = reconnect
        self._slots = asyncio.Semaphore(size)
        self._idle: list[L] = []
        self._tasks: dict[asyncio.Task[Any], L | None] = {}
        self._answering: dict[Answer[Any], asyncio.Task[Any]] = {}
        #: The last work of each order, and the requests that each work has waited for.
        self._latest: dict[Hashable, asyncio.Task[Any]] = {}
        self._requests_of: dict[asyncio.Task[Any] | None, list[asyncio.Task[Any]]] = {}
        self._closed = False

    async def run(self, request: Callable[[L], Awaitable[T]], *, commits: bool = False) -> T:
        """Make a request, and repeat it once on a new connection if an old one had died.

        One that ``commits`` raises `CommitUnknownError` instead.
        """
        return await self.outcome(self.start(request, commits=commits))

    def start(self, request: Callable[[L], Awaitable[T]], *, commits: bool = False) -> Answer[T]:
        """Begin what `run` does. Any number of callers may wait for its `outcome`."""
        return self._spawn(partial(self._serve, request, commits))

    async def in_order(self, order: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Do work that makes requests, even if the caller is cancelled.

        It begins once earlier work with the same ``order``, and all of its requests, have ended.
        """

        def forget(task: asyncio.Task[Any]) -> None:
            del self._requests_of[task]
            if self._latest.get(order) is task:
                del self._latest[order]

        answer: Answer[T] = self._spawn(partial(self._work, work, self._latest.get(order)))
        task = self._latest[order] = self._answering[answer]
        self._requests_of[task] = []
        task.add_done_callback(forget)
        return await self.outcome(answer)

    async def outcome(self, answer: Answer[T]) -> T:
        requests = self._requests_of.get(asyncio.current_task())
        if requests is not None and answer in self._answering:
            requests.append(self._answering[answer])
        await asyncio.wait([answer])
        outcome = self._closed_error() if answer.cancelled() else answer.result()
        if isinstance(outcome, StateBusError):
            raise copy.copy(outcome)
        return outcome

    async def close(self, grace: float = 1) -> None:
        """Give requests ``grace`` seconds to finish, then end them, and disconnect."""
        self._closed = True
        with anyio.CancelScope(shield=True):
            await self._drop_idle()
            while self._tasks:
                try:
                    await asyncio.wait(self._tasks, timeout=grace)
                finally:
                    for task, link in self._tasks.items():
                        (task.cancel if link is None else link.sever)()
                grace = 0.05

    def _spawn(self, serve: Callable[[Answer[T]], Coroutine[Any, Any, None]]) -> Answer[T]:
        def forget(task: asyncio.Task[Any]) -> None:
            answer.cancel()
            del self._tasks[task], self._answering[answer]

        # Work that began before the pool closed may go on through the grace period.
        if self._closed and asyncio.current_task() not in self._requests_of:
            raise self._closed_error()
        answer: Answer[T] = asyncio.get_running_loop().create_future()
        # An eager task factory would send a shared request before any call had joined it.
        task = self._answering[answer] = asyncio.Task(serve(answer))
        self._tasks[task] = None
        task.add_done_callback(forget)
        return answer

    async def _work(
        self, work: Callable[[], Awaitable[T]], after: asyncio.Task[Any] | None, answer: Answer[T]
    ) -> None:
        if after is not None and not (await asyncio.wait([after], timeout=self._server.timeout))[0]:
            answer.set_result(self._explain(TimeoutError()))
            await asyncio.wait([after])  # The next work in this order must not overtake it.
            return
        try:
            answer.set_result(await work())
        except Exception as error:
            answer.set_result(self._explain(error))
        # A request that timed out has its answer before it has been ended.
        for request in self._requests_of[asyncio.current_task()]:
            if not request.done():
                await asyncio.wait([request])

    async def _serve(
        self, request: Callable[[L], Awaitable[T]], commits: bool, answer: Answer[T]
    ) -> None:
        def reply(outcome: T | StateBusError) -> None:
            if not answer.done():
                answer.set_result(outcome)

        def timed_out() -> None:
            reply(self._lost(self._reason(TimeoutError()), commits))

        # Errors are made here and raised elsewhere, so that none is chained to a driver's.
        may_repeat = self._reconnect and not commits
        while not answer.done():
            try:
                reply(await self._attempt(request, timed_out))
            except _Lost as error:
                await self._drop_idle()
                if not may_repeat or self._closed:
                    reply(self._lost(str(error), commits))
                may_repeat = False
            except Exception as error:
                reply(self._explain(error))

    async def _attempt(
        self, request: Callable[[L], Awaitable[T]], timed_out: Callable[[], None]
    ) -> T:
        async with asyncio.timeout(self._server.timeout):
            await self._slots.acquire()
        try:
            return await self._send(await self._link(), request, timed_out)
        finally:
            self._slots.release()

    async def _link(self) -> L:
        while self._idle:
            link = self._idle.pop()
            if not self._reconnect or not await link.is_stale():
                return link
            await link.close()
        # A driver's wait_for can swallow one cancellation. anyio's deadline keeps cancelling.
        with anyio.fail_after(self._server.timeout):
            return await self._server.connect()

    async def _send(
        self, link: L, request: Callable[[L], Awaitable[T]], timed_out: Callable[[], None]
    ) -> T:
        sound = severed = False

        def give_up() -> None:
            nonlocal severed
            severed = True
            timed_out()
            link.sever()

        task = asyncio.current_task()
        assert task is not None
        self._tasks[task] = link
        timer = asyncio.get_running_loop().call_later(self._server.timeout, give_up)
        try:
            result = await request(link)
            sound = not severed
            return result
        except Exception as error:
            if isinstance(error, StateBusError | UnicodeError) or self._server.refusal(error):
                raise
            raise _Lost(self._reason(error)) from None
        finally:
            timer.cancel()
            if sound and not self._closed:
                self._idle.append(link)
            else:
                await link.close()
            self._tasks[task] = None

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    def _explain(self, error: Exception) -> StateBusError:
        if isinstance(error, StateBusError):
            return error
        if isinstance(error, UnicodeEncodeError):
            return InvalidValueError("A name holds a lone surrogate. Use valid Unicode text.")
        refusal = self._server.refusal(error)
        if refusal is None:
            return self._unavailable(self._reason(error))
        kind, advice = refusal
        return kind(f"{self._server.url} refused: {self._reason(error)}. {advice}")

    def _reason(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in time (timeout={self._server.timeout:g})"
        return self._server.url.scrub(error)

    def _lost(self, reason: str, commits: bool) -> StoreError:
        if not commits:
            return self._unavailable(reason)
        return CommitUnknownError(
            f"Lost contact with {self._server.url} during a commit: {reason}. The write is whole "
            "or absent: read the session to see which."
        )

    def _unavailable(self, reason: str) -> StoreUnavailableError:
        return StoreUnavailableError(
            f"Cannot reach {self._server.url}: {reason}. Check the address and that the server is "
            "running, then try again."
        )

    def _closed_error(self) -> MisuseError:
        return MisuseError(f"The store at {self._server.url} was closed. Open it again first.")
