import pytest

from statebus import blocking
from statebus.integrations.kit import connect


@pytest.fixture
def path(tmp_path):
    """A SQLite store, whose link is closed after the test."""
    link = connect(path := str(tmp_path / "chat.db"))
    yield path
    link.close()


@pytest.fixture
def session(path):
    """The session "s", on a bus that the adapter does not use."""
    with blocking.StateBus(path) as bus:
        yield bus.session("s")


@pytest.fixture
def anyio_backend():
    return "asyncio"
