"""A graph whose runs are turns of a session. Every way to run one ends in stream or astream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.errors import GraphDrained
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from statebus import ImmutableState, StateBus
from statebus.errors import InvalidValueError, MisuseError, ReentrantError, SetupError
from statebus.integrations.kit import Pending, Target, connect
from statebus.integrations.langgraph._callbacks import Stopped, StreamingWatcher, Waiter, Watcher
from statebus.integrations.langgraph._reading import config_of
from statebus.integrations.langgraph._records import MESSAGES
from statebus.integrations.langgraph._relay import Relay
from statebus.integrations.langgraph._resuming import Start, find_start, input_for
from statebus.integrations.langgraph._run import LIVE, LiveRun
from statebus.integrations.langgraph._saver import StateBusSaver

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])


def live(graph: Graph, target: Target | StateBusSaver, *, stream: bool = True) -> Graph:
    """Return a copy of a compiled graph that keeps its threads in ``target``, and runs in the open.

        agent = live(create_agent(model, tools), "chat.db")

    Each run takes its session's turn, and shows its tokens, tools and approvals there. After Stop
    it raises LangGraph's ``GraphDrained``. So that viewers see tokens, models stream under
    ``invoke`` too, unless ``stream`` is false.
    """
    if not isinstance(graph, Pregel):
        raise InvalidValueError(f"live() takes a compiled graph, got {type(graph).__name__}")
    own = graph.checkpointer
    if isinstance(target, StateBusSaver):
        saver = target
    elif isinstance(own, StateBusSaver) and own._link is connect(target):
        saver = own
    else:
        saver = StateBusSaver(target)
    if own is not None and own is not saver:
        raise SetupError("live() keeps the graph's checkpoints; compile it with no checkpointer")
    if not saver._shows_transcript:
        raise SetupError(
            "live() stores messages as plain text, which would bypass this saver's serde; "
            "compile the graph with the saver and use it without live()"
        )
    copy = graph.copy({"checkpointer": saver})
    plain = graph._plain_class if isinstance(graph, _LiveGraph) else type(graph)
    copy.__class__ = _live_class(plain, StreamingWatcher if stream else Watcher)
    return copy


@cache
def _live_class(plain: type, watcher: type[Watcher]) -> type[Any]:
    """A graph's copies keep its class, and no attribute that LangGraph does not know."""
    members = {"__slots__": (), "_plain_class": plain, "_watcher_class": watcher}
    return type(plain.__name__, (_LiveGraph, plain), members)


class _LiveGraph(Pregel[Any, Any, Any, Any]):
    _plain_class: ClassVar[type]
    _watcher_class: ClassVar[type[Watcher]]

    def stream(self, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
        stream: Callable[..., Any] = super().stream
        if _is_subgraph(address := _address(self, config)):
            yield from stream(input, config, **options)
            return
        call = _Call(self, address, options, None)
        if Relay.on_this_loop(call.key):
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
        relay = Relay()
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
        self._saver, self._link = graph.checkpointer, graph.checkpointer._link
        self._watcher_class = graph._watcher_class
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
        watcher = self._watcher_class(self._link, self.live, state)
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
