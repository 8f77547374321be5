"""The parts of one bus, wired together."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager
from typing import Protocol

import anyio

from statebus._engine.delivery.heads import HeadWatcher
from statebus._engine.delivery.listener import StoreListener
from statebus._engine.delivery.moves import MoveWatcher
from statebus._engine.delivery.publisher import Publisher
from statebus._engine.delivery.spawning import Spawner
from statebus._engine.durable.registry import Registry
from statebus._engine.files import FileCache
from statebus._engine.options import Options
from statebus._engine.runtime.lifetime import Lifetime
from statebus._engine.runtime.tasks import Job, Tasks
from statebus._engine.storage.cache import CachedSession, SessionCache
from statebus._engine.storage.reader import LogReader, Position, position_of
from statebus._engine.storage.statuses import Lister
from statebus._engine.write.flusher import Flusher
from statebus._engine.write.pipeline import Pipeline
from statebus._engine.write.removal import Remover
from statebus._state.buckets import Root
from statebus._state.policy import Policy
from statebus._state.state import ImmutableState, frozen
from statebus._state.subscribers import OnError
from statebus.stores import MemoryStore, Store


class OpenTurn(Protocol):
    """A turn that is waiting, running or ending, as closing the bus sees it."""

    released: anyio.Event

    def interrupt(self) -> None: ...

    def end(self) -> object: ...


class RunWorker(Protocol):
    """A worker, as its bus sees it."""

    @property
    def running(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    def begin(self) -> None: ...

    async def drain(self) -> None: ...


Source = Callable[[], Awaitable[Collection[str]]]


class DeadTurns(Protocol):
    """What ends the dead turns of some sessions, for as long as a block lasts."""

    def watch(self, source: Source) -> AbstractContextManager[None]: ...

    def watch_followed(self, session_id: str) -> AbstractContextManager[None]: ...


class Core:
    """What the public objects of one bus share. ``sender`` is what signals name as theirs."""

    reaper: DeadTurns

    def __init__(
        self, sender: object, store: Store, options: Options, on_error: OnError | None
    ) -> None:
        self.sender = sender
        self.store = store
        self.options = options
        self.lifetime = Lifetime()
        self.tasks = Tasks()
        self.reader = LogReader(store)
        self.lister = Lister(self.reader)
        # A subclass of the memory store might wait or fail, so it is treated like any other store.
        is_memory = type(store) is MemoryStore
        self.cache = SessionCache(None if is_memory else options.max_idle_sessions)
        listener = StoreListener(store, self.tasks)
        self.heads = HeadWatcher(self.reader, listener, self.tasks)
        self.reader.on_lost_writes = self.heads.lost_writes
        self.open_turns: set[OpenTurn] = set()
        self.flusher = Flusher(self.tasks, options.flush_interval, self.open_turns)
        self.takes_turns = True
        self.workers: list[RunWorker] = []
        #: Background work on the store, which any later bus can go on with.
        self.sweeps: list[Job] = []
        self.publisher = Publisher(sender, self.reader, self.heads, self.tasks, on_error)
        self.spawner = Spawner(self.publisher, self.tasks, self.reader)
        policy = Policy(options.count_tokens, options.guards, options.permissions)
        self.pipeline = Pipeline(
            self.reader, self.cache, self.publisher, self.tasks, self.lifetime, policy
        )
        self.remover = Remover(self.reader, self.cache, self.publisher, self.pipeline, policy)
        self.moves = MoveWatcher(store, listener, self.publisher.subscribers, self.tasks)
        self.durables = Registry(
            self.reader, self.publisher, self.moves, self.pipeline, self.tasks, options
        )

    async def current(self, session_id: str) -> Root:
        """Return a state that holds every commit made before this call."""
        return (await self.current_at(session_id))[0]

    async def current_at(self, session_id: str) -> tuple[Root, Position]:
        """Return such a state, and its position in the log."""
        self.lifetime.check()
        session = self.cache.hold(session_id)
        try:
            root = await self.reader.current(session)
            return root, position_of(session, root)
        finally:
            self.cache.drop(session)

    def frozen(self, root: Root) -> ImmutableState:
        return frozen(root, self.options.count_tokens)

    def files_of(self, session: CachedSession) -> FileCache:
        if session.files is None:
            session.files = FileCache(self.options.max_cached_files, self.options.max_cached_bytes)
        return session.files
