"""Sessions in one SQLite file, which several processes may share."""

from statebus.stores.sqlite._store import SQLiteStore

__all__ = ["SQLiteStore"]
