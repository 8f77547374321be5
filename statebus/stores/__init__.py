"""Where sessions are kept, and the interface for writing a store of your own.

The durable stores are in `statebus.stores.sqlite`, `.postgres` and `.redis`.
"""

from statebus.stores._base import FORMAT_VERSION, Append, Head, Listing, Page, Store
from statebus.stores._locate import store_for
from statebus.stores._memory import MemoryStore

__all__ = [
    "FORMAT_VERSION",
    "Append",
    "Head",
    "Listing",
    "MemoryStore",
    "Page",
    "Store",
    "store_for",
]
