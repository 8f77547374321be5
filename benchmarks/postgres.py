"""A throwaway PostgreSQL on loopback, beside the Agents SDK's session on SQLAlchemy and asyncpg."""

import asyncio

import psycopg

from benchmarks._logs import agents
from benchmarks._measure import Row, expect
from benchmarks._servers import Suite
from tests.servers import Postgres


def _ask(server: Postgres, query: str) -> object:
    with psycopg.connect(server.address()) as connection:
        return connection.execute(query).fetchall()[0][0]


def _clients(server: Postgres) -> int:
    query = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
    return _ask(server, query) - 1


_SUITE = Suite("PostgreSQL", "SQLAlchemySession", agents.postgres, _clients)
TARGETS = _SUITE.targets()


def run(tiny: bool) -> list[Row]:
    with Postgres() as server:
        for setting in "fsync", "synchronous_commit":
            expect(setting, _ask(server, f"SHOW {setting}"), "on")
        return asyncio.run(_SUITE.run(server, tiny))
