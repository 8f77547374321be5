import pytest

from statebus.plugins import Catalog
from tests.plugins.support import running


@pytest.fixture
def place(setup, tmp_path):
    """The argument for a Catalog: nothing, but for Redis, which needs a database beside it."""
    return str(tmp_path / "catalog.db") if setup[0] == "redis" else None


@pytest.fixture
def where(setup, target, tmp_path):
    """A database in which another program can query the tables."""
    return target if setup[0] in ("sqlite", "postgres") else str(tmp_path / "catalog.db")


@pytest.fixture
async def catalog(target, place):
    catalog = Catalog(place)
    async with running(target, catalog):
        yield catalog
