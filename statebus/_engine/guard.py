"""Marking a plugin's guards, and finding them. `_state/guards.py` runs them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from statebus._model.message import Message
from statebus._model.values import check_function
from statebus._state.guards import Guard
from statebus._state.subscribers import is_async, name_of
from statebus.errors import MisuseError

G = TypeVar("G", bound=Callable[[Any, str, Message], Message | None])
_MARK = "_statebus_guard"


def guard(method: G) -> G:
    """Show a plugin's method, ``(self, session_id, message)``, each message before it is stored.

    It returns a changed message, or None to let it pass, or raises `RefusedError`. It must be plain
    and have no side effects, because a write may run again.
    """
    _check_plain(check_function(method, "guard", "of (self, session_id, message)"))
    vars(method)[_MARK] = True
    return method


def guards_of(plugins: Iterable[object]) -> tuple[Guard, ...]:
    """Return the guards by plugin, then in the order of definition. An override is one too."""
    guards = tuple(getattr(plugin, name) for plugin in plugins for name in _marked(type(plugin)))
    for method in guards:
        _check_plain(method)
        try:
            inspect.signature(method).bind("session_id", "message")
        except TypeError:
            problem = f"the guard {name_of(method)} must take (self, session_id, message)"
            raise MisuseError(problem) from None
    return guards


def _marked(cls: type) -> Iterable[str]:
    return dict.fromkeys(
        name
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        # A static or class method may have its mark on either side of its own decorator.
        for marked in (member, getattr(member, "__func__", None))
        if getattr(marked, _MARK, None) is True
    )


def _check_plain(method: object) -> None:
    if is_async(method):
        raise MisuseError(
            f"the guard {name_of(method)} must be plain, not async, because it runs inside a write"
        )
