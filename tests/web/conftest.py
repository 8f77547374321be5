import contextlib
import shutil
from pathlib import Path

import pytest

from statebus import StateBus
from statebus.web import create_app
from tests.web.support import CHROMIUM_FLAGS, anyone, http, serving


@pytest.fixture
async def browser():
    """Headless Chromium, through Playwright's async API. It needs asyncio."""
    api = pytest.importorskip("playwright.async_api", reason="needs playwright")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    async with api.async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    """A page. An uncaught exception in it, or in another tab of its context, fails the test."""
    context = await browser.new_context()
    failures = []
    context.on("weberror", lambda failure: failures.append(failure.error))
    yield await context.new_page()
    assert not failures


@pytest.fixture(scope="session")
def node():
    """The path of node, once the packages in tests/web/package.json are known to be there."""
    path = shutil.which("node")
    if path is None or not Path(__file__).with_name("node_modules").is_dir():
        pytest.skip("needs node, and `npm install --no-package-lock --prefix tests/web`")
    return path


@pytest.fixture
def anyio_backend(setup):
    """uvicorn and Playwright run on asyncio alone."""
    return "asyncio"


@pytest.fixture
async def open_bus():
    """``await open_bus(store)`` gives a bus. A failure of its spawned work fails the test."""
    failures = []
    async with contextlib.AsyncExitStack() as stack:
        yield lambda store=None, **options: stack.enter_async_context(
            StateBus(store, on_error=lambda error, event: failures.append(error), **options)
        )
    assert not failures


@pytest.fixture
async def serve(open_bus):
    """``await serve(bus, **options)`` runs `create_app` under uvicorn, and gives a client of it."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(bus, authorize=anyone, **options):
            app = create_app(bus, authorize=authorize, **options)
            url = await stack.enter_async_context(serving(app))
            return await stack.enter_async_context(http(url))

        yield start
