import pytest

from statebus.integrations.kit import connect


@pytest.fixture
def link(target, bus):
    """A bus on a thread of its own, beside the test's ``bus``, or for memory that bus itself."""
    link = connect(target if isinstance(target, str) else bus)
    yield link
    link.close()
