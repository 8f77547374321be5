import pytest

from statebus import StateBus
from statebus.integrations.kit import connect
from tests.ai_sdk.conftest import node, serve  # noqa: F401
from tests.integrations.shared.agent import FRAMEWORKS
from tests.web.conftest import browser, page  # noqa: F401
from tests.web.inspector.conftest import console, expect  # noqa: F401


@pytest.fixture
def anyio_backend(setup):
    """The frameworks run on asyncio alone."""
    return "asyncio"


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    package = FRAMEWORKS[request.param]
    pytest.importorskip(package, reason=f"needs {package}")
    return request.param


@pytest.fixture
def file(tmp_path, script):
    path = str(tmp_path / "chat.db")
    yield path
    script.open_gate()
    connect(path).close()


@pytest.fixture
async def session(file):
    """The session "s", on a bus that no adapter uses."""
    async with StateBus(file) as bus:
        yield bus.session("s")
