"""These tests share a browser and two servers. Playwright's sync API keeps a loop running, so the
fixtures end with the package, before any async test."""

import contextlib
import fcntl
import shutil
import subprocess

import pytest

from tests.assistant.support import EXAMPLE, Hold, Server
from tests.web.support import CHROMIUM_FLAGS


@pytest.fixture(scope="package")
def bundle():
    if not (shutil.which("npm") and (EXAMPLE / "node_modules").is_dir()):
        pytest.skip("needs node, and `npm install --no-package-lock --prefix examples/assistant`")
    built, sources = (
        EXAMPLE / "dist" / "main.js",
        [*EXAMPLE.glob("page/**/*"), EXAMPLE / "package.json"],
    )
    with (EXAMPLE / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another pytest worker may be serving the bundle.
        if not built.exists() or any(s.stat().st_mtime > built.stat().st_mtime for s in sources):
            shutil.rmtree(built.parent, ignore_errors=True)
            subprocess.run(["npm", "run", "--silent", "build"], cwd=EXAMPLE, check=True)


@pytest.fixture(scope="package")
def servers(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistant")
    with Server(folder) as one, Server(folder) as two:
        yield one, two
    assert "Traceback" not in one.log + two.log


@pytest.fixture
def hold(servers):
    yield (hold := Hold(servers[0].folder))
    hold.release()


@pytest.fixture(scope="package")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """``visit(server, user)`` signs in afresh. An exception in a page fails the test."""
    failures = []
    with contextlib.ExitStack() as stack:

        def sign_in(server, user="alice", **options):
            context = stack.enter_context(browser.new_context(**options))
            context.on("weberror", lambda failure: failures.append(failure.error))
            page = context.new_page()
            page.goto(server.url)
            page.get_by_role("button", name=f"Continue as {user}").click()
            page.get_by_text(f"Hello, {user}.").wait_for()
            return page

        yield sign_in
    assert not failures


@pytest.fixture
def page(visit, servers):
    return visit(servers[0])
