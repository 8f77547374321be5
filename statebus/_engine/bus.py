"""The bus: opens a store, hands out sessions, and delivers what it commits."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypedDict, TypeVar, TypeVarTuple, Unpack, overload

import anyio

from statebus._engine import retention
from statebus._engine.closing import close
from statebus._engine.core import Core
from statebus._engine.delivery.causes import CAUSE
from statebus._engine.durable.spec import Spec, Start
from statebus._engine.guard import guards_of
from statebus._engine.listing import SessionPages, query_of
from statebus._engine.live_listing import LivePages, SessionsWatch
from statebus._engine.options import Options
from statebus._engine.plugin import Plugin, call_hook, handlers_of, load_plugin
from statebus._engine.rewriting import check_can_rewrite
from statebus._engine.session import Session
from statebus._engine.stats import Stats, SubscriberStats
from statebus._engine.subscribers import Subscriber, SubscriberInfo, list_subscribers
from statebus._engine.sweeping import Expiry, sweep_cache
from statebus._engine.turn.reaper import Reaper
from statebus._engine.write.locks import enclosing
from statebus._model.agent import Permissions, listed
from statebus._model.message import Message
from statebus._model.tokens import CountTokens, estimate_tokens
from statebus._model.values import check_count, check_flag, check_name, wrong_type
from statebus._state.guards import run_guards
from statebus._state.subscribers import (
    OnError,
    Subscription,
    event_types,
    is_async,
    name_of,
)
from statebus.errors import InvalidValueError, MisuseError, ReentrantError
from statebus.events import Event
from statebus.stores import Store, store_for

E = TypeVar("E", bound=Event)
Args = TypeVarTuple("Args")


class SubscribeOptions(TypedDict, total=False):
    session_id: str | None
    concurrency: int
    buffer: int
    durable: str | None
    start: Start
    retries: int
    backoff: float


class StateBus:
    """Use it as ``async with StateBus(...) as bus``, once, on one event loop.

    ``store`` is nothing (memory), a path (SQLite), a URL or a `Store`. ``on_error(error, event)``
    hears of each failure of a subscriber, or of spawned work (with no event). All times are in
    seconds: ``lease`` is how long a dead process can block a session's turns, and with ``ttl``
    sessions that nobody has written to for that long are deleted. ``permissions`` hold in every
    session, beside its own, and the stricter verdict wins. ``catch_up_timeout`` is how long
    ``session.delete()`` waits for durable subscribers. Messages are erased once they have been
    stored for ``max_age``, and an attachment that no message uses goes after ``upload_ttl``.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        plugins: Iterable[Plugin | str] = (),
        permissions: Permissions | None = None,
        count_tokens: CountTokens = estimate_tokens,
        on_error: OnError | None = None,
        lease: float = 15.0,
        flush_interval: float = 0.05,
        close_timeout: float = 5.0,
        ttl: float | None = None,
        max_idle_sessions: int = 512,
        max_cached_files: int = 100,
        max_cached_bytes: int = 16 * 2**20,
        catch_up_timeout: float = 5.0,
        max_age: float | None = None,
        upload_ttl: float = 86_400.0,
    ) -> None:
        self.plugins = tuple(load_plugin(plugin) for plugin in listed(plugins, "plugins"))
        options = Options(
            count_tokens,
            lease,
            flush_interval,
            close_timeout,
            ttl,
            max_idle_sessions,
            max_cached_files,
            max_cached_bytes,
            guards_of(self.plugins),
            permissions,
            catch_up_timeout,
            max_age,
            upload_ttl,
        )
        options.check()
        self._core = Core(self, store_for(store), options, on_error)
        self._core.reaper = Reaper(self._core)
        self._live_pages = LivePages(self._core)
        self._started: list[tuple[Plugin, list[Subscription]]] = []

    def session(self, session_id: str) -> Session:
        """Return a cheap handle. Nothing exists until it is written to."""
        return Session(self._opened, session_id)

    def sessions(
        self,
        limit: int = 100,
        *,
        after: str | None = None,
        where: Mapping[str, Any] | None = None,
        status: str | None = None,
    ) -> SessionPages:
        """List sessions without loading them, the most recently written first.

        Await the result for one page, or use ``async for`` for all. They must have the metadata
        in ``where``, and that ``status``. ``after`` is the ``position`` that ended the page before.
        """
        return SessionPages(self._opened, query_of(limit, where, status), after)

    async def delete_sessions(self, where: Mapping[str, Any]) -> list[str]:
        """Delete every session with this metadata, and its children. Returns the listed ids."""
        if not query_of(1, where, None).labels:
            raise InvalidValueError('where: say whose sessions, as in {"user": "u42"}', "where")
        gone: list[str] = []
        while page := await self.sessions(where=where):
            for info in page:
                await self.session(info.id).delete()
                gone.append(info.id)
        return gone

    def watch_sessions(
        self,
        limit: int = 100,
        *,
        where: Mapping[str, Any] | None = None,
        status: str | None = None,
        recover: bool = False,
    ) -> SessionsWatch:
        """Deliver the first page of `sessions` now, and again whenever any process changes it.

        Use it in ``async with``. Changes that come close together make one new page. With
        ``recover``, a listed session's turn is ended if its process has died.
        """
        return SessionsWatch(
            self._live_pages, query_of(limit, where, status), check_flag(recover, "recover")
        )

    @overload
    def subscribe(
        self, handler: Callable[[Event], object], /, **options: Unpack[SubscribeOptions]
    ) -> Subscription: ...
    @overload
    def subscribe(
        self, handler: Callable[[E], object], only: type[E], /, **options: Unpack[SubscribeOptions]
    ) -> Subscription: ...
    @overload
    def subscribe(
        self,
        handler: Callable[[Any], object],
        first: type[Event],
        second: type[Event],
        /,
        *more: type[Event],
        **options: Unpack[SubscribeOptions],
    ) -> Subscription: ...
    @overload
    def subscribe(
        self,
        handler: Callable[[list[Any]], Awaitable[object]],
        /,
        *types: type[Event],
        batch: Literal[True],
        **options: Unpack[SubscribeOptions],
    ) -> Subscription: ...
    def subscribe(
        self,
        handler: Callable[[Any], Any],
        /,
        *types: type[Event],
        session_id: str | None = None,
        concurrency: int = 1,
        buffer: int = 1024,
        durable: str | None = None,
        start: Start = "beginning",
        batch: bool = False,
        retries: int = 10,
        backoff: float = 0.1,
    ) -> Subscription:
        """Call ``handler`` with each event that this bus commits, or with those of these classes.

        A plain function runs inline and must not block. An async one runs in its own task, on
        ``concurrency`` sessions at a time; past ``buffer`` events behind, it reads from the log.

        With a ``durable`` name, an async handler hears every session of the store instead, from
        any process and at least once. A new name begins at ``start``. An event that fails is tried
        ``retries`` times more, after ``backoff`` seconds and then twice as long each time, and is
        then parked. With ``batch`` the handler takes a list of one session's events.
        """
        publisher, lifetime = self._core.publisher, self._core.lifetime
        if lifetime.begun:
            lifetime.check()
        classes = event_types(types)
        session_id = None if session_id is None else check_name(session_id, "session_id")
        check_count(concurrency, "concurrency", 1)
        spec = Spec(durable or "", handler, classes, concurrency, start, batch, retries, backoff)
        if durable is not None:
            if not is_async(handler) or session_id is not None or buffer != 1024:
                raise InvalidValueError(
                    "durable= needs an async handler, and takes neither session_id= nor buffer="
                )
            return self._core.durables.add(spec._replace(name=durable))
        if spec != Spec("", handler, classes, concurrency):
            raise InvalidValueError("start=, batch=, retries= and backoff= need durable=")
        if not is_async(handler):
            if concurrency > 1:
                raise InvalidValueError("concurrency= needs an async handler")
            return publisher.subscribers.add(handler, classes, session_id)
        check_count(buffer, "buffer", 1)
        return publisher.add_mailbox(handler, classes, session_id, buffer, concurrency)

    def guarded(self, session_id: str, message: Message) -> Message:
        """Return a message as the guards would have it stored, or raise `RefusedError`.

        Nothing is stored. To store it, add the original: every write runs the guards itself.
        """
        if type(message) is not Message:
            raise wrong_type("message", "a Message", message)
        return run_guards(self._core.options.guards, check_name(session_id, "session_id"), message)

    async def subscribers(self) -> list[SubscriberInfo]:
        """Describe every durable subscriber of the store. This looks at every session."""
        return await list_subscribers(self._opened)

    def subscriber(self, name: str) -> Subscriber:
        """Return a handle with which to retry, skip, rewind or remove a durable subscriber."""
        return Subscriber(self._opened, name)

    def spawn(self, fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run ``fn(*args)`` in a task that outlives its caller. A failure goes to ``on_error``."""
        self._core.lifetime.check()
        self._core.spawner.start(fn, args)

    async def drain(self) -> None:
        """Wait until subscribers have handled every event so far, and what they wrote back."""
        self._core.lifetime.check()
        cause = CAUSE.get()
        if enclosing() or (cause is not None and cause.active):
            raise ReentrantError("drain() inside a handler or a transaction would wait on itself")
        await self._core.durables.drain()
        await anyio.lowlevel.checkpoint()

    def stats(self) -> Stats:
        core = self._opened
        committer = core.pipeline.committer
        subscribers = [
            SubscriberStats(name_of(box.handler), box.lag, box.buffered, box.size)
            for box in core.publisher.mailboxes
        ]
        for name, worker in core.durables.workers.items():
            subscribers.append(stats := SubscriberStats(name, worker.lag, 0, 0))
            stats.durable, stats.parked = True, tuple(worker.queue.parked)
        totals = Stats(
            events=core.pipeline.events,
            appends=core.pipeline.appends,
            commits=committer.commits or core.pipeline.appends,  # In memory each is its own.
            largest_commit=max(committer.largest, min(core.pipeline.appends, 1)),
            queued_appends=committer.queued,
            sessions_in_memory=len(core.cache.all),
            followed_sessions=len(core.heads.tails),
            tasks=len(core.tasks.jobs),
            subscribers=tuple(subscribers),
        )
        totals.running = sum(worker.running for worker in core.workers)
        totals.waiting = sum(worker.waiting for worker in core.workers)
        return totals

    @property
    def store(self) -> Store:
        """The store that the bus opens and closes."""
        return self._core.store

    @property
    def _opened(self) -> Core:
        if not self._core.lifetime.begun:
            self._core.lifetime.check()
        return self._core

    async def __aenter__(self) -> Self:
        core = self._core
        if core.lifetime.begun:
            raise MisuseError("a bus opens once; make a new StateBus")
        await core.store.open()
        core.pipeline.opened()
        await core.tasks.open()
        core.lifetime.begin()
        core.tasks.start(sweep_cache, core)
        if core.options.ttl is not None:
            core.sweeps.append(core.tasks.start(Expiry(core, core.options.ttl).run))
        try:
            if core.options.max_age is not None:
                check_can_rewrite(core.store)
            retention.start(core)
            core.durables.open()
            for plugin in self.plugins:
                await self._start(plugin)
            await core.durables.opened()
            for runs in core.workers:  # Only now, so that every plugin hears what they write.
                runs.begin()
        except BaseException:
            core.durables.stop()  # One of them may belong to a plugin that did not start.
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # The task group never learns of the block's exception, so that comes out as itself.
        await close(self._opened, self._started)

    async def _start(self, plugin: Plugin) -> None:
        plugin.bus = self
        await call_hook(plugin.start)
        subscriptions: list[Subscription] = []
        self._started.append((plugin, subscriptions))
        for handler, (types, options) in handlers_of(plugin):
            subscriptions.append(self.subscribe(handler, *types, **options))

    def __repr__(self) -> str:
        return f"<StateBus on {self._core.store!r}>"
