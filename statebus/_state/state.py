"""The two modes of state, which share every rule."""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, overload

from statebus._model.blocks import ToolResultBlock
from statebus._model.data import BAD_SHAPE
from statebus._model.message import Message
from statebus._model.tokens import CountTokens, estimate_tokens
from statebus._model.values import check_function, check_name, wrong_type
from statebus._state.base import fold
from statebus._state.buckets import Root
from statebus._state.conversation import UsageWriter, add_message, entry_of
from statebus._state.editing import EditReader, EditWriter, links
from statebus._state.permissions import PermissionReader, PermissionWriter
from statebus._state.reply import ReplyReader
from statebus._state.subscribers import (
    Cascade,
    OnError,
    Subscribers,
    Subscription,
    event_types,
    is_async,
)
from statebus._state.tasks import TaskReader, TaskWriter
from statebus._state.tools import AWAITING, ToolReader
from statebus._state.turns import TurnReader, add_in_turn
from statebus._state.variables import VariableReader, VariableWriter
from statebus.errors import InvalidValueError, MisuseError, StateBusError
from statebus.events import Event, MessageAdded, MessageReplaced, ReplyDelta, ToolStatusChanged

E = TypeVar("E", bound=Event)


class State(
    EditReader, PermissionReader, ReplyReader, TaskReader, ToolReader, TurnReader, VariableReader
):
    """What can be read from either mode. States are equal when all that they hold is."""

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


class AppState(State, UsageWriter, EditWriter, PermissionWriter, TaskWriter, VariableWriter):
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
        self._count = count_tokens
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
        fold(self._root, event)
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
    __slots__ = ("cascade", "depth", "queue")

    def __init__(self, events: list[Event]) -> None:
        self.queue = deque([(event, 0) for event in events])
        self.cascade = Cascade()
        self.depth = 0


class ImmutableState(State):
    """A state that never changes. Each change returns another, which shares structure with it."""

    __slots__ = ()

    def __init__(self, session_id: str, *, count_tokens: CountTokens = estimate_tokens) -> None:
        self._root = Root(check_name(session_id, "session_id"))
        self._count = count_tokens

    def snapshot(self) -> "ImmutableState":
        return self

    def evolve(self, change: Callable[[AppState], object]) -> "ImmutableState":
        """Return the state that results from calling ``change`` on a mutable draft of this one."""
        check_function(change, "change", "of a draft")
        draft = draft_of(self._root, self._count)
        try:
            result = change(draft)
        finally:
            draft._stage = "closed"
        if inspect.iscoroutine(result):
            refuse_async_change(result)
        return frozen(draft._root, self._count)

    def apply(self, event: Event) -> "ImmutableState":
        """Fold in the next event of the log."""
        root = self._root.copy()
        fold_next(root, event)
        return frozen(root, self._count)

    def add_message(self, message: Message) -> "ImmutableState":
        return self.evolve(lambda draft: draft.add_message(message))

    def set_variable(self, key: str, value: object) -> "ImmutableState":
        return self.evolve(lambda draft: draft.set_variable(key, value))

    def delete_variable(self, key: str) -> "ImmutableState":
        return self.evolve(lambda draft: draft.delete_variable(key))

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


def draft_of(root: Root, count: CountTokens) -> AppState:
    """Return a state over a copy of the root, which gathers its events and tells nobody."""
    state = object.__new__(AppState)
    state._root = root.copy()
    state._count = count
    state._events = []
    state._stage = "draft"
    state._subscribers = state._relay = None
    return state


def fold_next(root: Root, event: Event) -> None:
    """Fold an event that came from outside, checking that it continues this log."""
    if not isinstance(event, Event):
        raise wrong_type("event", "an Event", event)
    if event.seq != root.seq + 1:
        raise InvalidValueError(f"the state is at seq {root.seq}, so event {event.seq} is not next")
    try:
        _check_fits(root, event)
        fold(root, event)
    except (StateBusError, *BAD_SHAPE) as error:
        raise InvalidValueError(f"event {event.seq} does not fit the state: {error}") from None
    root.log_id = event.log_id


def _check_fits(root: Root, event: Event) -> None:
    """Check what reducers take on trust, because the command that made the event checked it."""
    if isinstance(event, MessageAdded):
        if root.conversation.entries.get(event.message.id):
            raise ValueError(f"message {event.message.id!r} is there already")
        results = event.message.tool_results
        if len({*event.answers}) != len(results) or not all(
            map(root.tools.open.get, event.answers)
        ):
            raise ValueError("its results do not answer open calls")
    elif isinstance(event, MessageReplaced):
        old = entry_of(root, event.message.id).message
        keys = [[call.key for call in message.tool_calls] for message in (old, event.message)]
        if links(old) != links(event.message) or keys[0] != keys[1]:
            raise ValueError("it changes the message's role, calls or results")
    elif isinstance(event, ReplyDelta) and isinstance(event.block, ToolResultBlock):
        raise ValueError("a reply cannot hold a tool result")
    elif isinstance(event, ToolStatusChanged) and event.status not in (*AWAITING, "allowed"):
        raise ValueError(f"{event.status!r:.80} is not a status")


def refuse_async_change(coroutine: Any) -> NoReturn:
    coroutine.close()
    raise MisuseError("the function must be plain, not async; to await, use session.transaction()")
