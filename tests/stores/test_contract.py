import pytest

from statebus.stores import MemoryStore, store_for
from statebus.testing.contract import StoreContract


class TestMemory(StoreContract):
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


class TestSQLite(Durable):
    @pytest.fixture
    def target(self, tmp_path):
        return tmp_path / "chat.db"


class Remote(Durable):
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
