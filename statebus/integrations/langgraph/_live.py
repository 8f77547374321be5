"""A graph whose runs are turns of a session. Every way to run one ends in stream or astream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

import anyio
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.errors import GraphDrained
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from statebus import ImmutableState, StateBus
from statebus.errors import InvalidValueError, MisuseError, ReentrantError, SetupError
from statebus.integrations.kit import Pending, Target, connect
from statebus.integrations.langgraph._callbacks import Stopped, Waiter, Watcher
from statebus.integrations.langgraph._reading import config_of
from statebus.integrations.langgraph._records import MESSAGES
from statebus.integrations.langgraph._resuming import Start, find_start, input_for
from statebus.integrations.langgraph._run import LIVE, LiveRun
from statebus.integrations.langgraph._saver import StateBusSaver

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])

#: Seconds in which a stream that its reader has left is expected to be closed.
_CLOSING = 1.0


def live(graph: Graph, target: Target | StateBusSaver) -> Graph:
    """Return a copy of a compiled graph that keeps its threads in ``target``, and runs in the open.

        agent = live(create_agent(model, tools), "chat.db")

    Each run takes its session's turn, and shows its tokens, tools and approvals there. After Stop
    it raises LangGraph's ``GraphDrained``.
    """
    if not isinstance(graph, Pregel):
        raise InvalidValueError(f"live() takes a compiled graph, got {type(graph).__name__}")
    own = graph.checkpointer
    if isinstance(target, StateBusSaver):
        saver = target
    elif isinstance(own, StateBusSaver) and own.link is connect(target):
        saver = own
    else:
        saver = StateBusSaver(target)
    if own is not None and own is not saver:
        raise SetupError("live() keeps the graph's checkpoints; compile it with no checkpointer")
    if not saver.shows_transcript:
        raise SetupError(
            "live() stores messages as plain text, which would bypass this saver's serde; "
            "compile the graph with the saver and use it without live()"
        )
    copy = graph.copy({"checkpointer": saver})
    if not isinstance(copy, _LiveGraph):
        copy.__class__ = _live_class(type(graph))
    return copy


@cache
def _live_class(kind: type) -> type[Any]:
    return type(kind.__name__, (_LiveGraph, kind), {"__slots__": ()})


class _LiveGraph(Pregel[Any, Any, Any, Any]):
    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        stream: Callable[..., Any] = super().stream
        if _is_subgraph(address := _address(self, config)):
            yield from stream(input, config, **options)
            return
        call = _Call(self, address, options, None)
        if _Relay.on_this_loop(call.key):
            raise ReentrantError(
                "a sync run would block the event loop that an async run of its thread needs; "
                "use ainvoke or astream"
            )
        with call.live.run, call.stopping():
            where = call.find_start().result()
            snapshot = self.get_state(where) if where else None
            input, config = call.prepare(input, config, snapshot, is_async=False).result()
            with closing(stream(input, config, **options)) as chunks:
                yield from chunks

    async def astream(self, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        astream: Callable[..., Any] = super().astream
        if _is_subgraph(address := _address(self, config)):
            async with aclosing(astream(input, config, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        relay = _Relay()
        call = _Call(self, address, options, relay.stop)
        await relay.register(call.key)

        async def run() -> None:
            async with call.live.run:
                with call.stopping(), relay.stoppable():
                    where = await call.find_start()
                    snapshot = await self.aget_state(where) if where else None
                    arguments = await call.prepare(input, config, snapshot, is_async=True)
                    async with aclosing(astream(*arguments, **options)) as chunks:
                        async for chunk in chunks:
                            await relay.send(chunk)

        async with aclosing(relay.receive(run)) as chunks:
            async for chunk in chunks:
                yield chunk


def _address(graph: Pregel[Any, Any, Any, Any], config: RunnableConfig | None) -> dict[str, Any]:
    """Return the ``configurable`` that names the thread. It may be that of the calling node."""
    configs = [config, graph.config]
    with suppress(RuntimeError):
        configs.append(get_config())
    for one in configs:
        # LangGraph takes unknown keys of a config as configurable ones.
        address = {**one, **one.get("configurable", {})} if one else {}
        if address.get("thread_id") is not None:
            return address
    raise InvalidValueError('give the session as config={"configurable": {"thread_id": ...}}')


def _is_subgraph(address: dict[str, Any]) -> bool:
    if address.get("checkpoint_ns") and LIVE not in address:
        raise MisuseError("this live graph runs as a subgraph; call live() on the outermost graph")
    return bool(address.get("checkpoint_ns"))


class _Call:
    """The steps that a sync and an async run share."""

    def __init__(
        self,
        graph: _LiveGraph,
        address: dict[str, Any],
        options: dict[str, Any],
        on_stop: Callable[[], None] | None,
    ) -> None:
        if options.get("durability") == "exit" or options.get("checkpoint_during") is False:
            raise InvalidValueError('a live graph stores each step; leave out durability="exit"')
        if not isinstance(graph.checkpointer, StateBusSaver):
            raise MisuseError("this live graph has been given another checkpointer")
        self._saver, self._link = graph.checkpointer, graph.checkpointer.link
        self._thread_id = address["thread_id"]
        self._start = Start(address.get("checkpoint_id"), [], is_chosen=True)
        run = self._link.run(self._saver.session_id(self._thread_id), on_stop=on_stop)
        self.live = LiveRun(run, MESSAGES in graph.channels)
        self.key = self._link, run.session_id

    def find_start(self) -> Pending[RunnableConfig | None]:
        async def find(bus: StateBus) -> RunnableConfig | None:
            if self._start.checkpoint_id is None:
                self._start = await self._saver._read(bus, self._thread_id, find_start)
            id = self._start.checkpoint_id
            return config_of(self._thread_id, "", id) if id else None

        return self._link.call(find)

    def prepare(
        self, input: Any, config: Any, snapshot: StateSnapshot | None, is_async: bool
    ) -> Pending[tuple[Any, RunnableConfig]]:
        live, start = self.live, self._start
        live.is_rewound = start.is_rewound
        live.is_fresh = start.is_rewound and start.checkpoint_id is None
        if snapshot and snapshot.metadata:
            live.stored_step = snapshot.metadata.get("step", live.stored_step)

        async def prepare(bus: StateBus) -> tuple[Any, RunnableConfig]:
            session = bus.session(live.run.session_id)
            given = await input_for(session, live, start, snapshot, input)
            return given, self._config(config, await session.snapshot(), is_async)

        return self._link.call(prepare)

    def _config(self, given: Any, state: ImmutableState, is_async: bool) -> RunnableConfig:
        watcher = Watcher(self._link, self.live, state)
        handlers: list[BaseCallbackHandler] = [Waiter(watcher), watcher] if is_async else [watcher]
        given = given or {}
        callbacks = given.get("callbacks")
        if isinstance(callbacks, BaseCallbackManager):
            callbacks = callbacks.copy()
            for handler in handlers:
                callbacks.add_handler(handler)
        else:
            callbacks = [*(callbacks or ()), *handlers]
        configurable = {**given.get("configurable", {}), LIVE: self.live}
        if self._start.is_rewound and self._start.checkpoint_id:
            configurable["checkpoint_id"] = self._start.checkpoint_id
        return cast(RunnableConfig, {**given, "callbacks": callbacks, "configurable": configurable})

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Give a run that was stopped one ending, wherever it was at the time."""
        try:
            yield
        except (Exception, Stopped, asyncio.CancelledError) as error:
            if self.live.run.stopped or isinstance(error, Stopped):
                raise GraphDrained("stopped") from None
            raise


class _Relay:
    """Runs a graph in a task of its own, so that Stop cancels the graph and not its caller."""

    _END = object()
    #: The relays of each session that have not ended. Each loop has its own.
    _open: ClassVar[dict[Hashable, list["_Relay"]]] = {}

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Any] = asyncio.Queue()
        self._can_stop = self._is_cancelled = False
        self._reader: asyncio.Task[Any] | None = None
        self._closed = asyncio.Event()

    @classmethod
    def on_this_loop(cls, session: Hashable) -> list["_Relay"]:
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
