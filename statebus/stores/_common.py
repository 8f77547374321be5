"""What the durable stores share: their checks, and the wording of their errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from statebus.errors import InvalidValueError, MisuseError, NewerFormatError, SetupError, StoreError
from statebus.stores._base import FORMAT_VERSION, Store

#: Above every seq and position, and exact in SQL, in Lua and as a Redis score.
HIGHEST = 2**53 - 1


def on_asyncio() -> bool:
    """Say whether the running event loop is asyncio's."""
    return anyio.get_cancelled_exc_class().__module__.startswith("asyncio")


@contextmanager
def needs_extra(extra: str, driver: str) -> Iterator[None]:
    """Explain a driver that cannot be imported."""
    try:
        yield
    except ImportError as error:
        raise SetupError(
            f"This store needs {driver}, which could not be imported. Install statebus with its "
            f"{extra} extra: in a checkout, pip install '.[{extra}]'."
        ) from error


def check_format(found: object, where: str) -> int:
    """Return a stored format version, or refuse one that is garbled or newer than ours."""
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(found)):
        raise StoreError(
            f"{where} has no readable statebus format version (found {found!r:.40}). It is "
            "damaged or belongs to another program: restore a backup, or choose another place."
        )
    if int(str(found)) > FORMAT_VERSION:
        raise NewerFormatError(
            f"{where} is in format {found}, and this statebus reads format {FORMAT_VERSION}. "
            "Nothing was changed. Upgrade statebus to open it."
        )
    return int(str(found))


def parse_position(after: str | None) -> int:
    """Return the tick that a listing continues below."""
    if after is None:
        return HIGHEST
    if not isinstance(after, str) or not re.fullmatch(r"[0-9]{1,16}", after):
        raise InvalidValueError(
            f"after: {after!r:.80} is not a position in a listing. Pass one from an earlier page."
        )
    return int(after)


def span(after: int, limit: int) -> tuple[int, int]:
    """Return the first and last seq of a read, within what a database can count."""
    return min(after + 1, HIGHEST), min(after + limit, HIGHEST)


def not_open(store: Store) -> MisuseError:
    return MisuseError(f"{store!r} is not open. Use it inside `async with`.")


def no_store(where: str) -> StoreError:
    return StoreError(f"There is no statebus store at {where}. Check the name, or create it first.")
