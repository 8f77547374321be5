import contextlib
import shutil
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from statebus import StateBus
from statebus.plugins import Worker
from statebus.web import create_app
from tests.copilotkit.support import Node, Site, agent
from tests.web.support import anyone, http, serving


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def node():
    path = shutil.which("node")
    if path is None or not Path(__file__).with_name("node_modules").is_dir():
        pytest.skip("needs node, and `npm install --no-package-lock --prefix tests/copilotkit`")
    node = Node(path)
    yield node
    node.close()


@pytest.fixture(params=["inbox", "handler"])
def mode(request):
    return request.param


@pytest.fixture
async def open_site(node, mode, tmp_path):
    """``await open_site(**options)`` serves a SQLite file at /chat. It may be called again."""
    failures = []

    async def on_message(turn, message, request):
        await agent(turn)

    async with contextlib.AsyncExitStack() as stack:

        async def start(authorize=anyone, works=True, plugins=(), **options):
            workers = [Worker(agent, drain=0.01)] if mode == "inbox" and works else []
            bus = StateBus(
                str(tmp_path / "chat.db"),
                plugins=[*workers, *plugins],
                on_error=lambda error, event: failures.append(error),
            )
            await stack.enter_async_context(bus)
            options |= {"inbox": True} if mode == "inbox" else {"on_message": on_message}
            app = Starlette(routes=[Mount("/chat", create_app(bus, authorize, **options))])
            url = await stack.enter_async_context(serving(app)) + "/chat"
            return Site(node, url, bus, await stack.enter_async_context(http(url)))

        yield start
    assert not failures


@pytest.fixture
async def site(open_site):
    return await open_site()
