"""From a path or a URL to a store."""

import os

from statebus.stores._base import Store
from statebus.stores._memory import MemoryStore


def store_for(target: str | os.PathLike[str] | Store | None, *, create: bool = True) -> Store:
    """Return the unopened store that ``target`` names."""
    if isinstance(target, Store):
        return target
    if target is None:
        return MemoryStore()
    raise NotImplementedError
