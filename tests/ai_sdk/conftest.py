import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from statebus import Permissions, Rule, StateBus
from statebus.plugins import Worker
from statebus.web import create_app
from tests.ai_sdk.support import Agent, Node, Site
from tests.web.support import anyone, http, serving

HERE = Path(__file__).parent


@pytest.fixture
def anyio_backend(setup):
    """uvicorn runs on asyncio alone."""
    return "asyncio"


@pytest.fixture(scope="session")
def node():
    path = shutil.which("node")
    if path is None or not (HERE / "node_modules").is_dir():
        pytest.skip("needs node, and `npm install --no-package-lock --prefix tests/ai_sdk`")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([path, HERE / "driver.mjs"], **pipes) as process:
        yield Node(process)
        process.kill()


@pytest.fixture
async def serve(node, tmp_path):
    """``await serve(mode)`` gives a `Site`. All the sites of a test share one SQLite file."""
    failures, file = [], str(tmp_path / "chat.db")
    async with contextlib.AsyncExitStack() as stack:

        async def start(mode="inbox", id="s", authorize=anyone, plugins=(), **options):
            agent = Agent()
            bus = StateBus(
                file,
                plugins=[*plugins, *([Worker(agent, retries=0, drain=0)] * (mode == "inbox"))],
                permissions=Permissions(rules=[Rule("ask", "pay")]),
                on_error=lambda error, event: failures.append(error),
            )
            if mode == "on_message":
                options["on_message"] = lambda turn, message, request: agent(turn)
                options["on_resume"] = lambda turn, request: agent(turn)
            chat = create_app(bus, authorize, inbox=mode != "on_message", **options)
            await stack.enter_async_context(bus)
            url = await stack.enter_async_context(serving(Starlette(routes=[Mount("/chat", chat)])))
            await node.run("use(url)", url=url)
            client = await stack.enter_async_context(http(f"{url}/chat"))
            return Site(node, bus, file, client, agent, id)

        yield start
        assert await node.run("close()") == []
    assert [error for error in failures if "sk-private" not in str(error)] == []


@pytest.fixture(params=["inbox", "on_message"])
def mode(request):
    return request.param


@pytest.fixture
async def site(serve, mode):
    return await serve(mode)
