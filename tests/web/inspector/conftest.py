import pytest

from statebus import StateBus
from tests.web.inspector.support import running


@pytest.fixture
async def app(tmp_path):
    """The bus of the app that is being inspected, from another process."""
    async with StateBus(tmp_path / "app.db") as bus:
        yield bus


@pytest.fixture
async def server(app, tmp_path):
    with running(tmp_path, "serve", "--store", "app.db", "--port", 0) as command:
        yield command
    assert "Traceback" not in command.output


@pytest.fixture
async def url(server):
    return await server.url()


@pytest.fixture
def console(page):
    """What the tabs logged. It must be empty by the end, so clear what a test brings about."""
    lines = []
    page.context.on("console", lambda message: lines.append(message.text))
    yield lines
    assert not lines


@pytest.fixture
def expect(console):
    from playwright.async_api import expect

    expect.set_options(timeout=30_000)
    return expect
