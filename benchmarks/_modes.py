"""Three ways to hold a session's state, behind the same few calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks._measure import fill
from statebus import AppState, ImmutableState, Message
from statebus.events import MessageAdded

Listener = Callable[[Message], object]


class Mode:
    """Holds the current version of a state that is replaced on each change."""

    state: Any

    def append(self, message: Message) -> None:
        self.state = self.state.add_message(message)

    def set_variable(self, value: int) -> None:
        self.state = self.state.set_variable("key-0", value)

    @contextmanager
    def telling(self, listener: Listener) -> Iterator[Listener]:
        """Yield an append that the listener hears of. An immutable state's holder has to tell."""

        def append(message: Message) -> None:
            self.state = self.state.add_message(message)
            listener(self.state.messages[-1])

        yield append


class Mutable(Mode):
    def __init__(self, history: list[Message]) -> None:
        self.state = AppState("s")
        fill(self.state, history)

    def append(self, message: Message) -> None:
        self.state.add_message(message)

    def set_variable(self, value: int) -> None:
        self.state.set_variable("key-0", value)

    @contextmanager
    def telling(self, listener: Listener) -> Iterator[Listener]:
        with self.state.subscribe(lambda event: listener(event.message), MessageAdded):
            yield self.append


class Shared(Mode):
    def __init__(self, history: list[Message]) -> None:
        self.state = ImmutableState("s").evolve(partial(fill, messages=history))


@dataclass(frozen=True, slots=True)
class _Copy:
    """The usual hand-written immutable state. It checks nothing, and copies only containers."""

    messages: list[Message]
    variables: dict[str, int]

    def add_message(self, message: Message) -> "_Copy":
        return _Copy(self.messages + [message], self.variables.copy())  # noqa: RUF005 (no spare room)

    def set_variable(self, key: str, value: int) -> "_Copy":
        return _Copy(self.messages.copy(), self.variables | {key: value})

    def snapshot(self) -> "_Copy":
        return self


class Copied(Mode):
    def __init__(self, history: list[Message]) -> None:
        self.state = _Copy(history.copy(), {f"key-{n}": n for n in range(len(history) // 10)})

    def extend(self, messages: list[Message]) -> None:
        self.state = _Copy(self.state.messages + messages, self.state.variables)


MODES = {"mutable": Mutable, "shared immutable": Shared, "copy everything": Copied}
