import pytest

from statebus.stores import MemoryStore, store_for
from statebus.testing.contract import (
    FileContract,
    PackContract,
    PositionContract,
    RewriteContract,
    StatusContract,
    StoreContract,
    SubscriberContract,
)


class TestMemory(
    StoreContract,
    PositionContract,
    StatusContract,
    SubscriberContract,
    RewriteContract,
    FileContract,
):
    @pytest.fixture
    async def store(self):
        async with MemoryStore() as store:
            yield store


class Durable(StoreContract):
    @pytest.fixture
    async def store(self, target):
        async with store_for(target) as store:
            yield store

    @pytest.fixture
    async def peer(self, target):
        async with store_for(target) as store:
            yield store


class TestSQLite(
    Durable,
    PositionContract,
    StatusContract,
    SubscriberContract,
    RewriteContract,
    FileContract,
    PackContract,
):
    @pytest.fixture
    def target(self, tmp_path):
        return tmp_path / "chat.db"


class Remote(
    Durable,
    PositionContract,
    StatusContract,
    SubscriberContract,
    RewriteContract,
    FileContract,
    PackContract,
):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def target(self, request):
        return request.getfixturevalue(self.server).url()


class TestPostgres(Remote):
    server = "postgres_server"


class TestPgBouncer(Remote):
    server = "pgbouncer_server"


class TestRedis(Remote):
    server = "redis_server"
