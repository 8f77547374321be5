import logging

import pytest

from statebus import StateBus
from tests.engine.support import Failures


@pytest.fixture
def session(bus):
    return bus.session("s")


@pytest.fixture
async def elsewhere(bus, target):
    """The same session on a second bus, which shares nothing with the first but the store."""
    failures = Failures()
    async with StateBus(target, on_error=failures) as other:
        yield other.session("s")
    assert not failures


@pytest.fixture
def failures():
    return Failures()


@pytest.fixture(autouse=True)
def no_stray_errors(caplog):
    """Fail a test in which statebus logged an error, unless the test clears ``caplog``."""
    yield
    records = [*caplog.get_records("call"), *caplog.get_records("teardown")]
    ours = [record for record in records if record.name == "statebus"]
    assert not [record.getMessage() for record in ours if record.levelno >= logging.ERROR]
