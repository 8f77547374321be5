"""Where sessions are kept, and the interface for writing a store of your own.

The durable stores are in `statebus.stores.sqlite`, `.postgres` and `.redis`.
"""

from statebus.stores._base import FORMAT_VERSION, Append, Head, Listing, Page, Store
from statebus.stores._content import Rewrite
from statebus.stores._database import Database
from statebus.stores._locate import store_for
from statebus.stores._memory import MemoryStore
from statebus.stores._subscribers import Progress, Roster

__all__ = [
    "FORMAT_VERSION",
    "Append",
    "Database",
    "Head",
    "Listing",
    "MemoryStore",
    "Page",
    "Progress",
    "Rewrite",
    "Roster",
    "Store",
    "store_for",
]
