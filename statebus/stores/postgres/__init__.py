"""Sessions in PostgreSQL, for many machines. Needs the ``postgres`` extra, and asyncio."""

from statebus.stores._common import needs_extra

with needs_extra("postgres", "psycopg"):
    import psycopg  # noqa: F401

from statebus.stores.postgres._store import PostgresStore

__all__ = ["PostgresStore"]
