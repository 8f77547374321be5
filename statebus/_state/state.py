"""The two modes of state, which share every rule."""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, overload

from statebus._model.message import Message
from statebus._model.tokens import CountTokens, estimate_tokens
from statebus._model.values import check_function, check_name
from statebus._state.activity import ActivityReader
from statebus._state.branches import BranchReader, BranchWriter
from statebus._state.buckets import Root
from statebus._state.calls import CallWriter
from statebus._state.conversation import UsageWriter, add_message, guard_unless_stored
from statebus._state.editing import EditReader, EditWriter
from statebus._state.inbox import InboxReader, InboxWriter
from statebus._state.kept import RecordReader, RecordWriter
from statebus._state.permissions import PermissionReader, PermissionWriter
from statebus._state.policy import Policy
from statebus._state.reply import ReplyReader
from statebus._state.rules import fold_next, reducer_for
from statebus._state.subscribers import (
    Cascade,
    OnError,
    Subscribers,
    Subscription,
    event_types,
    is_async,
)
from statebus._state.tasks import TaskReader, TaskWriter
from statebus._state.tools import ToolReader
from statebus._state.turns import TurnReader, add_in_turn
from statebus._state.variables import VariableReader, VariableWriter
from statebus.errors import MisuseError
from statebus.events import Event

E = TypeVar("E", bound=Event)


class State(
    ActivityReader,
    BranchReader,
    EditReader,
    InboxReader,
    PermissionReader,
    RecordReader,
    ReplyReader,
    TaskReader,
    ToolReader,
    TurnReader,
    VariableReader,
):
    """What can be read from either mode. States are equal when all but their branches is."""

    __slots__ = ()

    def snapshot(self) -> "ImmutableState":
        """Return the state as it is now, at a cost that does not grow with it."""
        return frozen(self._root.copy(), self._count)

    def __eq__(self, other: object) -> bool:
        return self._root == other._root if isinstance(other, State) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.session_id)

    def __repr__(self) -> str:
        counts = f"{len(self.messages)} messages, {len(self.variables)} variables"
        return f"<{type(self).__name__} {self.session_id!r} at seq {self.seq}: {counts}>"


class AppState(
    State,
    UsageWriter,
    BranchWriter,
    CallWriter,
    EditWriter,
    InboxWriter,
    PermissionWriter,
    RecordWriter,
    TaskWriter,
    VariableWriter,
):
    """A session's state, which changes in place and then tells its subscribers.

    It needs no event loop and no store. Write to it from one thread, and hand snapshots to others.
    """

    __slots__ = ("__weakref__", "_events", "_relay", "_stage", "_subscribers")

    def __init__(
        self,
        session_id: str,
        *,
        count_tokens: CountTokens = estimate_tokens,
        on_error: OnError | None = None,
    ) -> None:
        self._root = Root(check_name(session_id, "session_id"))
        self._policy = Policy(count_tokens)
        self._events: list[Event] = []
        self._stage = "bare"
        self._subscribers: Subscribers | None = Subscribers(on_error)
        self._relay: _Relay | None = None

    @overload
    def subscribe(self, handler: Callable[[Event], object], /) -> Subscription: ...
    @overload
    def subscribe(self, handler: Callable[[E], object], only: type[E], /) -> Subscription: ...
    @overload
    def subscribe(
        self,
        handler: Callable[[Any], object],
        first: type[Event],
        second: type[Event],
        /,
        *more: type[Event],
    ) -> Subscription: ...
    def subscribe(self, handler: Callable[[Any], object], /, *types: type[Event]) -> Subscription:
        """Call a plain function with each event, or with those of these classes."""
        if is_async(handler):
            raise MisuseError("an AppState has no event loop; async handlers need bus.subscribe()")
        if self._subscribers is None:
            self._subscribers = Subscribers(None)
        return self._subscribers.add(handler, event_types(types))

    def add_message(self, message: Message) -> None:
        """Append a message. Adding the same one again does nothing, so a retry is safe."""
        if self._policy.guards:
            message = guard_unless_stored(self, message)
        if self._stage == "turn":
            add_in_turn(self, message)
        else:
            add_message(self, message)
        if self._stage == "bare":
            self._settle()

    def _log(self, event: Event) -> None:
        if self._stage == "closed":
            raise MisuseError(
                "this AppState belonged to a transaction or an update that has ended; "
                "start another to make changes"
            )
        if self._relay is not None and not self._events and self._subscribers is not None:
            self._relay.cascade.count(self._relay.depth, self._subscribers.running)
        if (reducer := reducer_for(type(event))) is not None:
            reducer(self._root, event)
        self._root.seq = event.seq
        self._events.append(event)

    def _settle(self) -> None:
        if self._stage != "bare" or self._subscribers is None:
            return
        events, self._events = self._events, []
        if self._relay is not None:
            # A subscriber is writing back. Everyone hears of that after the event at hand.
            self._relay.queue.extend([(event, self._relay.depth) for event in events])
            return
        relay = self._relay = _Relay(events)
        try:
            while relay.queue:
                event, depth = relay.queue.popleft()
                relay.depth = depth + 1
                self._subscribers.dispatch(event, self)
        finally:
            self._relay = None


class _Relay:
    """The events that subscribers have yet to hear, each with its depth in the cascade."""

    __slots__ = ("cascade", "depth", "queue")

    def __init__(self, events: list[Event]) -> None:
        self.queue = deque([(event, 0) for event in events])
        self.cascade = Cascade()
        self.depth = 0


class ImmutableState(State):
    """A state that never changes. Each change returns another, which shares structure with it."""

    __slots__ = ("_count",)

    def __init__(self, session_id: str, *, count_tokens: CountTokens = estimate_tokens) -> None:
        self._root = Root(check_name(session_id, "session_id"))
        self._count = count_tokens

    def snapshot(self) -> "ImmutableState":
        return self

    def evolve(self, change: Callable[[AppState], object]) -> "ImmutableState":
        """Return the state that results from calling ``change`` on a mutable copy of this one."""
        check_function(change, "change", "of a state")
        working = working_copy(self._root, Policy(self._count))
        try:
            result = change(working)
        finally:
            working._stage = "closed"
        if inspect.iscoroutine(result):
            refuse_async_change(result)
        return frozen(working._root, self._count)

    def apply(self, event: Event) -> "ImmutableState":
        """Fold in the next event of the log."""
        root = self._root.copy()
        fold_next(root, event)
        return frozen(root, self._count)

    def add_message(self, message: Message) -> "ImmutableState":
        return self.evolve(lambda state: state.add_message(message))

    def set_variable(self, key: str, value: object) -> "ImmutableState":
        return self.evolve(lambda state: state.set_variable(key, value))

    def delete_variable(self, key: str) -> "ImmutableState":
        return self.evolve(lambda state: state.delete_variable(key))

    def reset(self) -> "ImmutableState":
        return self.evolve(AppState.reset)

    def __reduce__(self) -> tuple[Any, ...]:
        return frozen, (self._root, estimate_tokens)


def frozen(root: Root, count: CountTokens) -> ImmutableState:
    """Wrap a root that nobody will change again."""
    state = object.__new__(ImmutableState)
    state._root = root
    state._count = count
    return state


def working_copy(root: Root, policy: Policy) -> AppState:
    """Return a state over a copy of the root, which gathers its events and tells nobody."""
    state = object.__new__(AppState)
    state._root = root.copy()
    state._policy = policy
    state._events = []
    state._files = ()
    state._stage = "working"
    state._subscribers = state._relay = None
    return state


def refuse_async_change(coroutine: Any) -> NoReturn:
    coroutine.close()
    raise MisuseError("the function must be plain, not async; to await, use session.transaction()")
