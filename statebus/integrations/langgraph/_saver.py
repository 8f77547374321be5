"""LangGraph's checkpointer interface. Each method has its work done on the bus's loop."""

import builtins
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_serializable_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import INTERRUPT

from statebus import AppState, StateBus
from statebus.errors import InvalidValueError
from statebus.integrations.kit import Pending, Target, connect
from statebus.integrations.langgraph._interning import Interner
from statebus.integrations.langgraph._pruning import Pruner
from statebus.integrations.langgraph._reading import Reader, config_of
from statebus.integrations.langgraph._records import CHECKPOINT, THREAD, pack, place_of, unpack
from statebus.integrations.langgraph._run import LIVE, LiveRun
from statebus.integrations.langgraph._threads import DIGESTED, Threads, Waiting, session_id_of
from statebus.integrations.langgraph._writing import Writer

T = TypeVar("T")
W = TypeVar("W", bound=Interner)


class StateBusSaver(BaseCheckpointSaver[int]):
    """Keeps each thread in the session of the same id, and its ``messages`` in the transcript.

        graph = builder.compile(checkpointer=StateBusSaver("chat.db"))

    ``target`` is a path, a URL, a store or a bus. With a ``serde`` that is not a plain
    ``JsonPlusSerializer``, such as one that encrypts, the transcript stays empty.
    """

    def __init__(self, target: Target, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde)
        self._link = connect(target)
        self._threads = Threads()

    @property
    def _shows_transcript(self) -> bool:
        return type(self.serde) is JsonPlusSerializer

    @staticmethod
    def session_id(thread_id: object) -> str:
        """Return the id of a thread's session: its own, unless no session can have that."""
        return session_id_of(thread_id)

    def close(self) -> None:
        """Close the bus, unless the app opened it. A path or a URL opens again when it is used."""
        self._link.close()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._link.call(self._get, config).result()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._link.call(self._get, config)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for found in self._link.call(self._search, config, filter, before, limit).result():
            if checkpoint := self.get_tuple(found):
                yield checkpoint

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for found in await self._link.call(self._search, config, filter, before, limit):
            if checkpoint := await self.aget_tuple(found):
                yield checkpoint

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._link.call(self._put, config, checkpoint, metadata, new_versions).result()

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._link.call(self._put, config, checkpoint, metadata, new_versions)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._link.call(self._put_writes, config, [*writes], (task_id, task_path)).result()

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await self._link.call(self._put_writes, config, [*writes], (task_id, task_path))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._link.call(self._history, config, channels).result()

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._link.call(self._history, config, channels)

    def delete_thread(self, thread_id: str) -> None:
        """Delete the thread's whole session."""
        self._link.call(_delete, thread_id).result()

    async def adelete_thread(self, thread_id: str) -> None:
        await self._link.call(_delete, thread_id)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Fork the thread's session. The target must be new."""
        self._link.call(_copy, source_thread_id, target_thread_id).result()

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._link.call(_copy, source_thread_id, target_thread_id)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Keep each namespace's last checkpoint and the transcript, or ``delete`` the sessions."""
        self._start_pruning(thread_ids, strategy).result()

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._start_pruning(thread_ids, strategy)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints of these runs. This reads those of every session."""
        self._link.call(self._delete_runs, _ids(run_ids, "run_ids")).result()

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._link.call(self._delete_runs, _ids(run_ids, "run_ids"))

    async def _read(self, bus: StateBus, thread_id: object, read: Callable[[Reader], T]) -> T:
        session = bus.session(session_id_of(thread_id))
        with self._threads.using(session.id) as thread:

            async def attempt() -> T:
                return read(Reader(await session.snapshot(), thread, self.serde))

            return await thread.settle(session, attempt)

    async def _write(
        self,
        bus: StateBus,
        thread_id: object,
        live: LiveRun | None,
        kind: type[W],
        write: Callable[[W], T],
    ) -> T:
        session = bus.session(session_id_of(thread_id))
        update: Callable[..., Awaitable[tuple[W, T]]] = live.update if live else session.update
        with self._threads.using(session.id) as thread:

            def change(state: AppState) -> tuple[W, T]:
                if kind is Writer and state.record_seq(THREAD) is None:
                    state.set_record(THREAD, _pack_id(thread_id), [])
                writer = kind(state, thread, self.serde, live.shown if live else None)
                return writer, write(writer)

            async def attempt() -> T:
                writer, result = await update(change)
                writer.remember()
                return result

            try:
                return await thread.settle(session, attempt)
            except Exception as error:
                if live:
                    live.stored(None, error)
                raise

    async def _get(self, bus: StateBus, config: RunnableConfig) -> CheckpointTuple | None:
        thread_id, namespace, live = _address(config)

        def read(reader: Reader) -> CheckpointTuple | None:
            if not namespace:
                reader.thread.failure = None
            saved = reader.saved(namespace, get_checkpoint_id(config) or reader.latest(namespace))
            return reader.checkpoint(thread_id, saved) if saved else None

        is_fresh = live and live.is_fresh and not namespace
        return None if is_fresh else await self._read(bus, thread_id, read)

    async def _history(
        self, bus: StateBus, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        thread_id, namespace, _ = _address(config)

        def read(reader: Reader) -> Mapping[str, DeltaChannelHistory]:
            saved = reader.saved(namespace, get_checkpoint_id(config) or reader.latest(namespace))
            return (
                reader.history(saved, channels) if saved else {c: {"writes": []} for c in channels}
            )

        return await self._read(bus, thread_id, read)

    async def _search(
        self,
        bus: StateBus,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> builtins.list[RunnableConfig]:
        given = config["configurable"] if config else {}
        namespace, only = given.get("checkpoint_ns"), given.get("checkpoint_id")
        bound = get_checkpoint_id(before) if before else None

        def read(reader: Reader) -> builtins.list[tuple[str, str]]:
            found = []
            prefix = CHECKPOINT + ("" if namespace is None else place_of(namespace))
            for saved in reader.all(prefix).values():
                if (only and saved.id != only) or (bound and saved.id >= bound):
                    continue
                facts = self.serde.loads_typed(saved.metadata) if filter else {}
                if all(facts.get(name) == value for name, value in (filter or {}).items()):
                    found.append((saved.id, saved.namespace))
            return found

        found = []
        for thread_id in [given["thread_id"]] if config else await _thread_ids(bus):
            found += [(*place, thread_id) for place in await self._read(bus, thread_id, read)]
        found.sort(key=lambda place: place[0], reverse=True)
        chosen = found if limit is None else found[: max(limit, 0)]
        return [config_of(thread_id, namespace, id) for id, namespace, thread_id in chosen]

    async def _put(
        self,
        bus: StateBus,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread_id, namespace, live = _address(config)
        parent_id = get_checkpoint_id(config)
        facts = get_serializable_checkpoint_metadata(config, metadata)
        shows, moves = self._shows_transcript and not namespace, not (live and live.is_rewound)

        def write(writer: Writer) -> builtins.list[Waiting]:
            key = writer.put(namespace, parent_id, checkpoint, facts, new_versions, shows, moves)
            return writer.put_waiting(key)

        with self._threads.using(session_id_of(thread_id)) as thread:
            try:
                for waiting in await self._write(bus, thread_id, live, Writer, write):
                    waiting.is_stored = True
            except Exception as error:
                if not namespace:
                    thread.announce(error)
                raise
            if not namespace:
                thread.announce(None)
        if live and not namespace:
            live.stored(metadata.get("step"))
        return config_of(thread_id, namespace, checkpoint["id"])

    async def _put_writes(
        self,
        bus: StateBus,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task: tuple[str, str],
    ) -> None:
        thread_id, namespace, live = _address(config)
        id = config["configurable"]["checkpoint_id"]
        shows = self._shows_transcript and not namespace
        session = bus.session(session_id_of(thread_id))

        def write(writer: Writer) -> None:
            writer.put_writes(namespace, id, writes, task, shows)

        with self._threads.using(session.id) as thread:
            # LangGraph's background threads can overtake each other. A checkpoint must come first,
            # so that messages are shown in order, and nothing is kept of what a guard has refused.
            key = CHECKPOINT + place_of(namespace, id)
            if not shows or await thread.wait_for(session, key, write):
                await self._write(bus, thread_id, live, Writer, write)
        if live and not namespace:
            await live.ask([one for name, value in writes if name == INTERRUPT for one in value])

    def _start_pruning(self, thread_ids: Sequence[str], strategy: str) -> Pending[None]:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidValueError(f"strategy: expected keep_latest or delete, got {strategy!r}")
        ids = _ids(thread_ids, "thread_ids")

        async def prune(bus: StateBus) -> None:
            for thread_id in sorted(ids):
                if strategy == "delete":
                    await _delete(bus, thread_id)
                else:
                    await self._prune(bus, thread_id, Pruner.all_but_latest)

        return self._link.call(prune)

    async def _delete_runs(self, bus: StateBus, run_ids: set[str]) -> None:
        for thread_id in await _thread_ids(bus) if run_ids else ():
            await self._prune(bus, thread_id, lambda pruner: pruner.of_runs(run_ids))

    async def _prune(
        self, bus: StateBus, thread_id: str, choose: Callable[[Pruner], Sequence[str]]
    ) -> None:
        if await self._write(bus, thread_id, None, Pruner, lambda p: p.delete(choose(p))):
            await bus.session(session_id_of(thread_id)).purge_records()


def _address(config: RunnableConfig) -> tuple[object, str, LiveRun | None]:
    given = config.get("configurable", {})
    if given.get("thread_id") is None:
        raise InvalidValueError('give the session as {"configurable": {"thread_id": ...}}')
    thread_id, live = given["thread_id"], given.get(LIVE)
    is_its_run = live is not None and live.run.session_id == session_id_of(thread_id)
    return thread_id, given.get("checkpoint_ns") or "", live if is_its_run else None


def _ids(given: Sequence[str], name: str) -> set[str]:
    if isinstance(given, str | bytes):
        raise InvalidValueError(f"{name}: expected a list of ids, got one string")
    return set(map(str, given))


def _pack_id(thread_id: object) -> bytes:
    return pack(str(thread_id).encode(errors="surrogatepass"))


async def _thread_ids(bus: StateBus) -> list[str]:
    ids = [info.id async for info in bus.sessions()]
    for index, id in enumerate(ids):
        if id.startswith(DIGESTED) and (found := await bus.session(id).read_records([THREAD])):
            ids[index] = unpack(THREAD, found[THREAD]).decode(errors="surrogatepass")
    return ids


async def _delete(bus: StateBus, thread_id: str) -> None:
    await bus.session(session_id_of(thread_id)).delete()


async def _copy(bus: StateBus, source_id: str, target_id: str) -> None:
    source = bus.session(session_id_of(source_id))
    if await source.info() is not None:
        fork = await source.fork(session_id_of(target_id))
        await fork.set_record(THREAD, _pack_id(target_id), [])
