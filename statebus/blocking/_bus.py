"""The bus for threads."""

import atexit
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

import anyio
import anyio.lowlevel

import statebus
from statebus import Message, Permissions, Plugin, SessionInfo
from statebus.blocking._bridge import Call, Ended, Loop, Zone
from statebus.blocking._delivery import Courier, Couriers, OnError, Subscription, Via, in_thread
from statebus.blocking._session import Session
from statebus.blocking._stream import Stream
from statebus.errors import InvalidValueError
from statebus.events import Event
from statebus.stores import Store

E = TypeVar("E", bound=Event)
P = ParamSpec("P")
T = TypeVar("T")


class Options(TypedDict, total=False):
    plugins: Iterable[Plugin | str]
    permissions: Permissions | None
    count_tokens: Callable[[Message], int]
    on_error: OnError | None
    lease: float
    flush_interval: float
    close_timeout: float
    ttl: float | None
    max_idle_sessions: int
    max_cached_files: int
    max_cached_bytes: int
    catch_up_timeout: float
    max_age: float | None
    upload_ttl: float


class SubscribeOptions(TypedDict, total=False):
    durable: str | None
    start: Literal["beginning", "now"]
    batch: bool
    retries: int
    backoff: float
    concurrency: int


class Subscriber:
    """The blocking form of what ``statebus.StateBus.subscriber`` returns."""

    def __init__(self, inner: statebus.Subscriber, zone: Zone) -> None:
        self.name = inner.name
        self._inner = inner
        self._zone = zone

    def info(self) -> statebus.SubscriberInfo:
        return self._zone.call(self._inner.info)

    def retry(self, session_id: str | None = None) -> int:
        return self._zone.call(lambda: self._inner.retry(session_id))

    def skip(self, session_id: str, through: int | None = None) -> None:
        self._zone.call(lambda: self._inner.skip(session_id, through))

    def rewind(self, session_id: str | None = None) -> int:
        return self._zone.call(lambda: self._inner.rewind(session_id))

    def remove(self) -> None:
        self._zone.call(self._inner.remove)


class _Calls(Plugin):
    """Ends threads' calls and open turns once handlers are done, while the bus can still write."""

    def __init__(self, zone: Zone) -> None:
        self.zone = zone

    async def serve(self) -> None:
        self._ended = anyio.Event()
        await self.zone.serve(lambda: None)
        self._ended.set()

    async def stop(self) -> None:
        self.zone.leave()
        await self._ended.wait()


def _on_loop(method: Callable[[statebus.StateBus], T]) -> Callable[["StateBus"], T]:
    return lambda bus: bus._zone.call_plain(lambda: method(bus._inner))


class StateBus:
    """Takes the arguments of `statebus.StateBus`, and is open once it is made.

    End it with `close` or a ``with`` block. One that is left open closes when Python exits.
    """

    def __init__(
        self, store: str | os.PathLike[str] | Store | None = None, **options: Unpack[Options]
    ) -> None:
        self._loop = Loop(self._main, self)
        self._zone, self._lifetime = Zone(self._loop), Zone(self._loop)
        self._couriers = Couriers(self._loop, options.get("on_error"))
        self._calls = _Calls(self._zone)
        self._inner = statebus.StateBus(store, **options)
        self.plugins = self._inner.plugins
        self._inner.plugins += (self._calls,)
        self._opened: Future[None] = Future()
        self._failure: BaseException | None = None
        self._loop.thread.start()
        try:
            self._loop.wait(self._opened)
        except BaseException:
            self._opened.add_done_callback(lambda _: self._lifetime.leave())
            raise
        atexit.register(self.close)

    @property
    def store(self) -> Store:
        """The store, whose async methods `call` can run."""
        return self._inner.store

    def session(self, session_id: str) -> Session:
        """Return a cheap handle. Nothing exists until it is written to."""
        return self._wrap(self._inner.session(session_id))

    def _wrap(self, session: statebus.Session) -> Session:
        return Session(session, self._zone, self._couriers)

    def sessions(
        self,
        limit: int = 100,
        *,
        after: str | None = None,
        where: Mapping[str, Any] | None = None,
        status: str | None = None,
    ) -> list[SessionInfo]:
        """Return one page of sessions. ``after`` is the ``position`` of the page before's last."""
        return self._zone.call(
            lambda: self._inner.sessions(limit, after=after, where=where, status=status)
        )

    def delete_sessions(self, where: Mapping[str, Any]) -> list[str]:
        """Delete every session with this metadata, and its children. Returns the listed ids."""
        return self._zone.call(lambda: self._inner.delete_sessions(where))

    def watch_sessions(
        self,
        limit: int = 100,
        *,
        where: Mapping[str, Any] | None = None,
        status: str | None = None,
        recover: bool = False,
    ) -> Stream[list[SessionInfo]]:
        """The first page of `sessions` now, and whenever any process changes it."""
        pages = self._inner.watch_sessions(limit, where=where, status=status, recover=recover)
        return Stream(self._zone, self._couriers, pages)

    @overload
    def subscribe(
        self,
        handler: Callable[[Event], object],
        /,
        *,
        session_id: str | None = None,
        via: Via | None = None,
        buffer: int = 1024,
        **options: Unpack[SubscribeOptions],
    ) -> Subscription: ...
    @overload
    def subscribe(
        self,
        handler: Callable[[E], object],
        /,
        *types: type[E],
        session_id: str | None = None,
        via: Via | None = None,
        buffer: int = 1024,
        **options: Unpack[SubscribeOptions],
    ) -> Subscription: ...
    def subscribe(
        self,
        handler: Callable[[Any], object],
        /,
        *types: type[Event],
        session_id: str | None = None,
        via: Via | None = None,
        buffer: int = 1024,
        **options: Unpack[SubscribeOptions],
    ) -> Subscription:
        """Call ``handler`` with each event that this bus commits, in order. It may use the bus.

        It runs on a worker thread, or on the UI's if ``via(callback)`` has a callback run there,
        as ``root.after_idle`` does. Past ``buffer`` events behind, it catches up from the log.
        With ``durable=`` and its options it is a durable subscriber, on a worker thread.
        """
        if via is not None and options.get("durable") is not None:
            raise InvalidValueError("a durable subscriber runs on a worker thread, not by via=")
        if via is not None and options.get("concurrency", 1) != 1:
            raise InvalidValueError("concurrency= needs worker threads; via= has only the UI's")
        courier = Courier(self._couriers, handler, via, buffer)
        given: dict[str, Any] = {"session_id": session_id, "buffer": buffer, **options}

        async def offer(event: Event) -> None:
            await courier.offer(event)

        offer.__qualname__ = courier.name
        # The bus must see a durable handler's failure, to try the event again.
        inner_handler = in_thread(handler) if options.get("durable") else offer
        inner = self._zone.call_plain(lambda: self._inner.subscribe(inner_handler, *types, **given))
        self._couriers.open.add(courier)
        return Subscription(courier, inner.close)

    def guarded(self, session_id: str, message: Message) -> Message:
        """Return a message as the guards would have it stored, or raise `RefusedError`."""
        return self._zone.call_plain(lambda: self._inner.guarded(session_id, message))

    def subscribers(self) -> list[statebus.SubscriberInfo]:
        """Describe every durable subscriber of the store."""
        return self._zone.call(self._inner.subscribers)

    def subscriber(self, name: str) -> Subscriber:
        """Return a handle with which to retry, skip, rewind or remove a durable subscriber."""
        return Subscriber(self._inner.subscriber(name), self._zone)

    def spawn(self, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Run a plain function in a thread that `close` waits for. It reports to ``on_error``."""
        work = in_thread(fn)
        self._zone.call_plain(lambda: self._inner.spawn(partial(work, *args, **kwargs)))

    def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run an async function on the bus's loop, such as a plugin's method, and wait for it."""
        return self._zone.call(lambda: fn(*args, **kwargs))

    def drain(self) -> None:
        """Wait until each event so far has been handled, or with ``via`` is queued for the UI."""
        Call(self._zone, self._inner.drain).result(self._couriers.refuse_deadlock)

    stats = _on_loop(statebus.StateBus.stats)

    def close(self) -> None:
        """Let handlers and spawned work finish, interrupt open turns and close the store."""
        self._loop.refuse_own_thread()
        atexit.unregister(self.close)
        if not self._loop.thread.is_alive():
            return
        for courier in self._couriers.held_up_by_me():
            courier.overflow()
        self._couriers.stopped.set()
        self._lifetime.leave()
        while self._loop.thread.is_alive():
            self._loop.thread.join(0.1)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def __enter__(self) -> Self:
        if self._lifetime.left:
            raise Ended
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def _main(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._calls.serve)
            await anyio.lowlevel.checkpoint()
            try:
                async with self._inner:
                    await self._lifetime.serve(lambda: self._opened.set_result(None))
            except BaseException as error:
                self._failure = error
                if not self._opened.done():
                    self._opened.set_exception(error)
            self._zone.leave()

    def __repr__(self) -> str:
        return f"<blocking {repr(self._inner)[1:]}"
