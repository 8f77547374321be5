"""Who hears an event, and what happens when one of them fails."""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any, Self

from statebus import signals
from statebus._model.event import Notice
from statebus._model.values import wrong_type
from statebus.errors import FeedbackLoopError, InvalidValueError, MisuseError
from statebus.events import Event

Handler = Callable[[Any], object]
OnError = Callable[[BaseException, Any], object]

#: Handlers may answer one another this deep freely, and this many more times after one write.
FREE_DEPTH = 4
MAX_FEEDBACK = 1000

logger = logging.getLogger("statebus")
_signal_named = signals._namespace.get


def name_of(handler: object) -> str:
    while isinstance(handler, functools.partial):
        handler = handler.func
    name: str = getattr(handler, "__qualname__", type(handler).__qualname__)
    return name


def is_async(handler: object) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(
        type(handler).__call__
    )


def is_interrupt(error: BaseException) -> bool:
    """Whether the program is being told to stop, rather than the code that was running failing.

    A signal handler that calls ``sys.exit()`` raises in whatever code it interrupts.
    """
    if not isinstance(error, SystemExit):
        return isinstance(error, KeyboardInterrupt)
    import signal
    import traceback

    handlers = {
        getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()
    }
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def event_types(types: Iterable[object]) -> tuple[type[Event], ...]:
    checked = []
    for kind in types:
        if not (isinstance(kind, type) and issubclass(kind, Event)):
            raise InvalidValueError(f"expected a class from statebus.events, got {kind!r:.80}")
        checked.append(kind)
    return tuple(checked) or (Event,)


def wants(types: tuple[type[Event], ...], event: Event) -> bool:
    """Whether a subscriber to these classes hears the event. A notice must be named."""
    return type(event) in types if isinstance(event, Notice) else isinstance(event, types)


class Cascade:
    """All that handlers do in answer to one write, however indirectly."""

    __slots__ = ("answers", "generation", "reported")

    def __init__(self, generation: int = 0) -> None:
        self.generation = generation
        self.answers = 0
        self.reported = False

    def count(self, depth: int, handler: object) -> None:
        """Note that a handler writes, and stop it if the cascade shows no sign of ending."""
        if depth < FREE_DEPTH:
            return
        self.answers += 1
        if self.answers > MAX_FEEDBACK:
            error = FeedbackLoopError(
                f"{name_of(handler)} was stopped: handlers answered their own events "
                f"{MAX_FEEDBACK} times in a row; make it skip the events that it causes"
            )
            vars(error)["_cascade"] = self
            raise error


class Subscription:
    """Ends with `close`, or with its ``with`` block."""

    __slots__ = ("_end",)

    def __init__(self, end: Callable[[], None]) -> None:
        self._end: Callable[[], None] | None = end

    def close(self) -> None:
        """Stop hearing events. Closing twice is harmless."""
        end, self._end = self._end, None
        if end is not None:
            end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Subscribers:
    """Calls plain handlers in the order of subscribing, and then the signal's receivers."""

    def __init__(self, on_error: OnError | None) -> None:
        if on_error is not None and (not callable(on_error) or is_async(on_error)):
            raise InvalidValueError("on_error must be a plain function of (error, event)")
        self.on_error = on_error
        self.counter = itertools.count()
        self.current: object = None
        #: What `dispatch` was given, for a handler that starts work of its own to find.
        self.origin: Any = None
        #: For each session, or for all, the handlers and their classes by order of subscribing.
        self._by_session: dict[str | None, dict[int, tuple[Handler, tuple[type[Event], ...]]]] = {}
        self._routes: dict[type[Event], tuple[Handler, ...]] = {}

    def add(
        self, handler: Handler, types: tuple[type[Event], ...], session_id: str | None = None
    ) -> Subscription:
        if not callable(handler) or (isinstance(handler, type) and issubclass(handler, Event)):
            raise wrong_type("handler", "a function, before the event classes", handler)
        order, group = next(self.counter), self._by_session.setdefault(session_id, {})
        group[order] = handler, types
        self._routes.clear()

        def remove() -> None:
            del group[order]
            if not group:
                del self._by_session[session_id]
            self._routes.clear()

        return Subscription(remove)

    def dispatch(self, event: Event, sender: object | None, origin: object = None) -> None:
        """Tell everyone of the event. Signals are sent only if there is a ``sender``."""
        handlers = self._routes.get(type(event))
        if event.session_id in self._by_session:
            handlers = self._route(event, (None, event.session_id))
        elif handlers is None:
            handlers = self._routes[type(event)] = self._route(event, (None,))
        signal = _signal_named(event.type)
        if signal is not None and signal.receivers and not signal.is_muted and sender is not None:
            receivers = signal.receivers_for(sender)
            handlers += tuple(functools.partial(_receive, fn, sender) for fn in receivers)
        self.origin = origin
        for handler in handlers:
            self.current = handler
            try:
                if (result := handler(event)) is not None:
                    _refuse_coroutine(result)
            except BaseException as error:
                if is_interrupt(error):
                    self.current = self.origin = None
                    raise
                self.report(error, event, self.running)
        self.current = self.origin = None

    @property
    def running(self) -> object:
        """The user's function that is being called now, if any."""
        current = self.current
        is_receiver = isinstance(current, functools.partial) and current.func is _receive
        return current.args[0] if is_receiver else current  # type: ignore[attr-defined]

    def report(self, error: BaseException, event: Event | None, culprit: object) -> None:
        if cascade := vars(error).pop("_cascade", None):
            if cascade.reported:
                return
            cascade.reported = True
        if self.on_error is not None:
            try:
                self.on_error(error, event)
                return
            except Exception:
                logger.exception("on_error failed")
        where = f" on {event.type} {event.seq} of session {event.session_id!r}" if event else ""
        logger.error("%s failed%s", name_of(culprit), where, exc_info=error)

    def _route(self, event: Event, groups: Iterable[str | None]) -> tuple[Handler, ...]:
        found = sorted(each for group in groups for each in self._by_session.get(group, {}).items())
        return tuple(handler for _, (handler, types) in found if wants(types, event))


def _receive(receiver: Callable[..., object], sender: object, event: Event) -> object:
    return receiver(sender, event=event)


def _refuse_coroutine(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise MisuseError(
            f"nothing awaits {result.__qualname__}(), which a plain handler returned; "
            "pass an async function itself to bus.subscribe(), or use bus.spawn()"
        )
