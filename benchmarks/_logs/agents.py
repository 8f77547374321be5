"""The OpenAI Agents SDK's sessions."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from agents import Session, SQLiteSession

from benchmarks._logs import Log

SQLITE = "SQLiteSession"


def _log(create: Callable[[str], Session]) -> Log:
    session_for = functools.cache(create)

    async def append(session: str, text: str) -> None:
        await session_for(session).add_items([{"role": "user", "content": text}])

    async def read(session: str) -> list[str]:
        return [item["content"] for item in await session_for(session).get_items()]

    return Log(append, read)


@asynccontextmanager
async def sqlite(path: Path) -> AsyncIterator[Log]:
    with ExitStack() as stack:
        yield _log(lambda name: stack.enter_context(closing(SQLiteSession(name, path))))


@asynccontextmanager
async def postgres(url: str) -> AsyncIterator[Log]:
    from agents.extensions.memory import SQLAlchemySession
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine(url.replace(":", "+asyncpg:", 1), pool_size=20, max_overflow=0)
    try:
        await SQLAlchemySession("setup", engine=engine, create_tables=True).get_items()
        yield _log(lambda name: SQLAlchemySession(name, engine=engine))
    finally:
        await engine.dispose()


@asynccontextmanager
async def redis(url: str) -> AsyncIterator[Log]:
    from agents.extensions.memory import RedisSession
    from redis.asyncio import Redis

    async with Redis.from_url(url, max_connections=1000) as client:
        yield _log(lambda name: RedisSession(name, redis_client=client))
