"""Running a command's async body.

A command fails by raising a `StateBusError`, an `OSError` or a `click.ClickException`, which `_app`
prints as one line. It also handles Ctrl-C and a closed pipe.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio

T = TypeVar("T")
Args = TypeVarTuple("Args")


def run(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Run a command's async body. An error from a task group comes out as itself."""
    try:
        return anyio.run(fn, *args)
    except BaseExceptionGroup as group:
        raise first_error(group) from None


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
