import pytest

from statebus import StateBus
from tests.engine.conftest import elsewhere, failures, no_stray_errors, session
from tests.guards.support import Censor

__all__ = ["elsewhere", "failures", "no_stray_errors", "session"]


@pytest.fixture
async def bus(target):
    """A bus with guards. `elsewhere` is on one without."""
    async with StateBus(target, plugins=[Censor()]) as bus:
        yield bus
