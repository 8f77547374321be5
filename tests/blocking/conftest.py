import pytest

from statebus.blocking import StateBus


@pytest.fixture
def failures():
    """What went to on_error. A test that expects any takes them out."""
    found = []
    yield found
    assert not found


@pytest.fixture
def bus(target, failures):
    with StateBus(target, on_error=lambda error, _: failures.append(error)) as bus:
        yield bus
