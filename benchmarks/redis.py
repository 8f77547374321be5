"""A throwaway Redis on loopback that syncs every write, beside the Agents SDK's session."""

import asyncio

import redis

from benchmarks._logs import agents
from benchmarks._measure import Row, expect
from benchmarks._servers import Suite
from tests.servers import Redis


def _clients(server: Redis) -> int:
    with redis.Redis.from_url(server.address()) as client:
        return len(client.client_list()) - 1


_SUITE = Suite("Redis", "RedisSession", agents.redis, _clients)
TARGETS = _SUITE.targets()


def run(tiny: bool) -> list[Row]:
    with Redis() as server:
        with redis.Redis.from_url(server.address(), decode_responses=True) as client:
            for setting, wanted in {"appendonly": "yes", "appendfsync": "always"}.items():
                expect(setting, client.config_get(setting)[setting], wanted)
        return asyncio.run(_SUITE.run(server, tiny))
