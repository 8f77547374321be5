"""Sessions in Redis or Valkey, for many machines. Needs the ``redis`` extra, and asyncio."""

from statebus.stores._common import needs_extra

with needs_extra("redis", "redis-py"):
    import redis.asyncio  # noqa: F401

from statebus.stores.redis._store import RedisStore

__all__ = ["RedisStore"]
