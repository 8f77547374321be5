"""The bus: opens a store, hands out sessions, and delivers what it commits."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, TypeVarTuple, overload

import anyio

from statebus._engine.causes import CAUSE
from statebus._engine.closing import close, stop_plugin, wind_down
from statebus._engine.core import Core
from statebus._engine.listing import SessionPages
from statebus._engine.mailbox import Mailbox
from statebus._engine.options import Options
from statebus._engine.plugin import Plugin, call_hook, handlers_of, load_plugin
from statebus._engine.session import Session
from statebus._engine.spawning import Spawned
from statebus._engine.stats import Stats, SubscriberStats
from statebus._engine.tasks import Tasks
from statebus._engine.transaction import enclosing
from statebus._model.agent import listed
from statebus._model.tokens import CountTokens, estimate_tokens
from statebus._model.values import check_count, check_name
from statebus._state.subscribers import (
    OnError,
    Subscribers,
    Subscription,
    event_types,
    is_async,
    logger,
    name_of,
)
from statebus.errors import InvalidValueError, MisuseError, ReentrantError, StoreError
from statebus.events import Event
from statebus.stores import Store, store_for

E = TypeVar("E", bound=Event)
Args = TypeVarTuple("Args")
_EXPIRE_AT_ONCE = 200


class StateBus:
    """Use it as ``async with StateBus(...) as bus``, once, on one event loop.

    ``store`` is nothing (memory), a path (SQLite), a URL or a `Store`. ``on_error(error, event)``
    hears of each failure of a subscriber, or of spawned work (with no event). All times are in
    seconds: ``lease`` is how long a dead process can block a session's turns, and with ``ttl``
    sessions that nobody has written to for that long are deleted.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        plugins: Iterable[Plugin | str] = (),
        count_tokens: CountTokens = estimate_tokens,
        on_error: OnError | None = None,
        lease: float = 15.0,
        flush_interval: float = 0.05,
        close_timeout: float = 5.0,
        ttl: float | None = None,
        max_idle_sessions: int = 512,
        max_cached_files: int = 100,
        max_cached_bytes: int = 16 * 2**20,
    ) -> None:
        self._options = Options(
            count_tokens,
            lease,
            flush_interval,
            close_timeout,
            ttl,
            max_idle_sessions,
            max_cached_files,
            max_cached_bytes,
        )
        self._options.check()
        self._store = store_for(store)
        self._subscribers = Subscribers(on_error)
        self._mailboxes: list[Mailbox] = []
        self._started: list[tuple[Plugin, list[Subscription]]] = []
        self._opened: Core | None = None
        self.plugins = tuple(load_plugin(plugin) for plugin in listed(plugins, "plugins"))

    def session(self, session_id: str) -> Session:
        """Return a cheap handle. Nothing exists until it is written to."""
        return Session(self._core, session_id)

    def sessions(
        self, limit: int = 100, *, after: str | None = None, where: Mapping[str, Any] | None = None
    ) -> SessionPages:
        """List sessions without loading them, the most recently written first.

        Await the result for one page, or use ``async for`` for all. ``where`` gives metadata that
        they must have, and ``after`` is the ``position`` of the last one of the page before.
        """
        return SessionPages(self._core, limit, after, where)

    @overload
    def subscribe(
        self,
        handler: Callable[[Event], object],
        /,
        *,
        session_id: str | None = None,
        concurrency: int = 1,
        buffer: int = 1024,
    ) -> Subscription: ...
    @overload
    def subscribe(
        self,
        handler: Callable[[E], object],
        only: type[E],
        /,
        *,
        session_id: str | None = None,
        concurrency: int = 1,
        buffer: int = 1024,
    ) -> Subscription: ...
    @overload
    def subscribe(
        self,
        handler: Callable[[Any], object],
        first: type[Event],
        second: type[Event],
        /,
        *more: type[Event],
        session_id: str | None = None,
        concurrency: int = 1,
        buffer: int = 1024,
    ) -> Subscription: ...
    def subscribe(
        self,
        handler: Callable[[Any], Any],
        /,
        *types: type[Event],
        session_id: str | None = None,
        concurrency: int = 1,
        buffer: int = 1024,
    ) -> Subscription:
        """Call ``handler`` with each event that this bus commits, or with those of these classes.

        A plain function runs inline and must not block. An async one runs in its own task, on
        ``concurrency`` sessions at a time; past ``buffer`` events behind, it reads from the log.
        """
        if self._opened is not None:
            self._opened.check()
        classes = event_types(types)
        session_id = None if session_id is None else check_name(session_id, "session_id")
        check_count(concurrency, "concurrency", 1)
        if not is_async(handler):
            if concurrency > 1:
                raise InvalidValueError("concurrency= needs an async handler")
            return self._subscribers.add(handler, classes, session_id)
        mailbox = Mailbox(handler, classes, check_count(buffer, "buffer", 1), concurrency)
        if self._opened is not None:
            mailbox.core = self._opened
        self._mailboxes.append(mailbox)

        def close() -> None:
            mailbox.close()
            self._mailboxes.remove(mailbox)

        return self._subscribers.add(mailbox.offer, (Event,), session_id, close)

    def spawn(self, fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run ``fn(*args)`` in a task that outlives its caller. A failure goes to ``on_error``."""
        self._core.check()
        self._spawned.start(fn, args)

    async def drain(self) -> None:
        """Wait until subscribers have handled every event so far, and what they wrote back."""
        self._core.check()
        cause = CAUSE.get()
        if enclosing() or (cause is not None and cause.active):
            raise ReentrantError("drain() inside a handler or a transaction would wait on itself")
        await self._core.outstanding.wait()
        await anyio.lowlevel.checkpoint()

    def stats(self) -> Stats:
        core, committer = self._core, self._core.committer
        return Stats(
            events=core.events,
            appends=core.appends,
            commits=committer.commits or core.appends,  # In memory each is its own commit.
            largest_commit=max(committer.largest, min(core.appends, 1)),
            queued_appends=len(committer.queue),
            sessions_in_memory=len(core.lives.all),
            followed_sessions=len(core.tails.all),
            tasks=len(core.tasks.jobs),
            subscribers=tuple(
                SubscriberStats(name_of(box.handler), box.lag, box.buffered, box.size)
                for box in self._mailboxes
            ),
        )

    @property
    def _core(self) -> Core:
        if self._opened is None:
            raise MisuseError("the bus is not open; use it inside `async with StateBus(...)`")
        return self._opened

    async def __aenter__(self) -> Self:
        if self._opened is not None:
            raise MisuseError("a bus opens once; make a new StateBus")
        await self._store.open()
        self._group = anyio.create_task_group()
        await self._group.__aenter__()
        core = Core(self, self._store, self._options, self._subscribers, Tasks(self._group))
        self._opened, self._spawned = core, Spawned(core)
        for mailbox in self._mailboxes:
            mailbox.core = core
        core.tasks.start(core.committer.run)
        core.tasks.start(self._sweep)
        try:
            for plugin in self.plugins:
                await self._start(plugin)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # The task group never learns of the block's exception, so that comes out as itself.
        core = self._core
        try:
            try:
                with anyio.CancelScope(shield=True):
                    await wind_down(core, self._spawned, self._mailboxes)
                    for plugin, subscriptions in reversed(self._started):
                        await stop_plugin(core, plugin, subscriptions)
            finally:
                with anyio.CancelScope(shield=True):
                    await close(core, self._mailboxes)
        finally:
            await self._group.__aexit__(None, None, None)

    async def _start(self, plugin: Plugin) -> None:
        plugin.bus = self
        await call_hook(plugin.start)
        subscriptions = [
            self.subscribe(handler, *types, concurrency=concurrency)
            for handler, (types, concurrency) in handlers_of(plugin)
        ]
        self._started.append((plugin, subscriptions))

    async def _sweep(self) -> None:
        core, ttl = self._core, self._options.ttl
        while True:
            await anyio.sleep(min(30.0, (ttl or 120.0) / 4))
            core.lives.sweep()
            try:
                while ttl and (expired := await core.store.expire(ttl, _EXPIRE_AT_ONCE)):
                    for session_id in expired:
                        core.forget(session_id)
            except StoreError as error:
                logger.warning("cannot expire idle sessions: %s", error)

    def __repr__(self) -> str:
        return f"<StateBus on {self._store!r}>"
