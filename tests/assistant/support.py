"""The example's servers, and what a user does on its page."""

import os
import subprocess
import sys
import time

import httpx
import pytest

from tests.conftest import ROOT
from tests.servers import free_port

EXAMPLE = ROOT / "examples" / "assistant"
HOST = ["uvicorn", "tests.assistant.host:app"]
#: The story as far as a hold lets it go.
HELD = "waste of ink."


def expect(locator):
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    api.expect.set_options(timeout=30_000)
    return api.expect(locator)


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def environment(**more):
    """No setting of the developer's may lead a test to a real model or store."""
    ours = ("OPENAI_", "ASSISTANT_", "STATEBUS_STORE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {"PYTHONPATH": str(ROOT), "NO_PROXY": "127.0.0.1"} | more


class Server:
    """``python -m MODULE`` in a process of its own. Those in one folder share a SQLite file."""

    def __init__(self, folder, module=HOST, **env):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [sys.executable, "-m", *module, "--port", str(self.port), "--no-access-log"]
        self._env, self._log = environment(**env), folder / f"{self.port}.log"

    def __enter__(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, cwd=self.folder, stdout=log, stderr=log
            )
        try:
            until(lambda: "running on" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def client(self, user=None):
        """Return an HTTP client, which the caller closes."""
        options = {"base_url": self.url, "trust_env": False, "timeout": 30}
        with httpx.Client(**options) as door:
            cookies = door.put("/user", json={"user": user}).cookies if user else None
        return httpx.Client(cookies=cookies, **options)


class Hold:
    """Holds the scripted replies of a folder's servers, until it is released."""

    def __init__(self, folder):
        self._file, self._holder = folder / "hold", folder / "holder"
        self._holder.unlink(missing_ok=True)
        self._file.touch()

    def release(self):
        self._file.unlink(missing_ok=True)

    def pid(self):
        """Return the process that is writing the held reply."""
        until(self._holder.is_symlink)
        return int(os.readlink(self._holder))


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def say(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def questions(page):
    return page.locator(".bubble")


def replies(page):
    return page.get_by_role("article", name="Assistant")


def ask(page, text):
    """Say something, and wait for all of its answer."""
    count = replies(page).count()
    say(page, text)
    expect(button(replies(page).nth(count), "Regenerate")).to_be_enabled()


def edit(page, index, text):
    button(page, "Edit").nth(index).click()
    page.get_by_label("Edited message").fill(text)
    page.keyboard.press("Enter")


def chat_id(page):
    return page.url.partition("#")[2]


def row(page, id=None):
    """A chat's link in the sidebar."""
    return page.get_by_role("navigation", name="Chats").locator(f'[href="#{id or chat_id(page)}"]')


def second_tab(page, server):
    tab = page.context.new_page()
    tab.goto(f"{server.url}/#{chat_id(page)}")
    return tab
