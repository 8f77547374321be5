"""From a path or a URL to a store."""

import os
import re

from statebus.errors import SetupError
from statebus.stores._base import Store
from statebus.stores._memory import MemoryStore

_CHOICES = (
    "Give a file path or a sqlite:///, postgresql:// or redis:// URL, or nothing to keep sessions "
    "in memory."
)
# The later alternatives catch a mistyped URL or a libpq string, which must not become a file name.
_SCHEME = re.compile(r"\s*([A-Za-z][\w+.-]+)://|\s*(?i:(sqlite|postgres(?:ql)?|rediss?)):/")
_LIBPQ = re.compile(r"(host|hostaddr|dbname|user|password|port)=\S*\s+\w+=")


def store_for(target: str | os.PathLike[str] | Store | None, *, create: bool = True) -> Store:
    """Return the unopened store that ``target`` names.

    None and ``":memory:"`` give a `MemoryStore`; a path or a ``sqlite:///`` URL a `SQLiteStore`;
    ``postgresql://`` a `PostgresStore`; ``redis://`` and ``rediss://`` a `RedisStore`. With
    ``create=False``, opening a store that is not there raises instead of creating it.
    """
    if isinstance(target, Store):
        return target
    if target is None or (isinstance(target, str) and target == ":memory:"):
        return MemoryStore()
    if not isinstance(target, str | os.PathLike):
        raise SetupError(f"A {type(target).__name__} does not name a store. {_CHOICES}")
    name = os.fsdecode(target)
    if _LIBPQ.match(name):
        raise SetupError(f"A connection string of key=value pairs is not a URL. {_CHOICES}")
    found = _SCHEME.match(name)
    if found is None:
        return _sqlite(name, create)
    if found[1] is None:
        raise SetupError(f"A {found[2]} URL is a string that starts with {found[2]}://. {_CHOICES}")
    return _from_url(found[1].lower(), name[found.end() :].rstrip(), create)


def _from_url(scheme: str, rest: str, create: bool) -> Store:
    if scheme == "sqlite":
        path = _sqlite_path(rest)
        return MemoryStore() if path == ":memory:" else _sqlite(path, create)
    if scheme in ("postgresql", "postgres"):
        from statebus.stores.postgres import PostgresStore

        return PostgresStore(f"{scheme}://{rest}", create=create)
    if scheme in ("redis", "rediss"):
        from statebus.stores.redis import RedisStore

        return RedisStore(f"{scheme}://{rest}", create=create)
    raise SetupError(f"No store has the URL scheme {scheme + '://'!r:.60}. {_CHOICES}")


def _sqlite_path(rest: str) -> str:
    from urllib.parse import unquote

    if not rest.startswith("/") or "?" in rest:
        raise SetupError(
            "A SQLite URL has no host and no query. Write sqlite:///relative.db or "
            "sqlite:////absolute.db, or give the plain path."
        )
    return unquote(rest[1:], errors="surrogateescape")


def _sqlite(path: str, create: bool) -> Store:
    from statebus.stores.sqlite import SQLiteStore

    if not path.strip():
        raise SetupError(f"The store's name is empty. {_CHOICES}")
    return SQLiteStore(path, create=create)
