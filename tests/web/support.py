"""Real uvicorn servers on loopback, and a reader of their event streams."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import anyio
import httpx
import uvicorn

from statebus import StateBus
from tests.conftest import ROOT

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def anyone(request, session_id, action):
    return True


def http(url, **options):
    return httpx.AsyncClient(base_url=url, trust_env=False, timeout=30, verify=False, **options)


async def until(condition, timeout=30):
    with anyio.fail_after(timeout):
        while not condition():
            await anyio.sleep(0.01)


@contextlib.asynccontextmanager
async def serving(app):
    """Run an app under uvicorn on this event loop, and give its URL."""
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, ws="none"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve)
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        except Exception as error:
            failure = error
        else:
            failure = None
        server.should_exit = True
    if failure:
        raise failure


class Worker:
    """``uvicorn APP`` in a process of its own. Started again, it has the same address."""

    def __init__(self, app, **env):
        self._command = [sys.executable, "-m", "uvicorn", app, "--no-access-log"]
        self._env = os.environ | {"PYTHONPATH": str(ROOT)} | env
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = os.path.join(self._folder.name, "log")
        try:
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        with open(self._log) as file:
            return file.read()

    async def start(self):
        with open(self._log, "w") as log:
            command = [*self._command, "--port", str(self.port)]
            self.process = subprocess.Popen(
                command, env=self._env, cwd=self._folder.name, stdout=log, stderr=log
            )
        await until(lambda: "running on" in self.log or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log

    async def stop(self, how=signal.SIGTERM):
        """Return the seconds that it took."""
        began = time.monotonic()
        self.process.send_signal(how)
        await until(lambda: self.process.poll() is not None)
        return time.monotonic() - began


class Events:
    """The frames of a response. ``id`` is that of the latest."""

    def __init__(self, response):
        self.response = response
        self._lines = response.aiter_lines()
        self.id = None

    async def line(self):
        line = await anext(self._lines)
        if line.startswith("id: "):
            self.id = line[4:]
        return line

    def __aiter__(self):
        return self

    async def __anext__(self):
        while not (line := await self.line()).startswith("data: "):
            pass
        return json.loads(line[6:])

    async def through(self, **fields):
        """Return the frames up to the first that has these fields."""
        frames = [await anext(self)]
        while not fields.items() <= frames[-1].items():
            frames.append(await anext(self))
        return frames


@contextlib.asynccontextmanager
async def events(client, path="/sessions/s/events", method="GET", **options):
    async with client.stream(method, path, **options) as response:
        assert response.status_code == 200, await response.aread()
        stream = Events(response)
        async with contextlib.aclosing(stream._lines):
            yield stream


async def stalled(url, path):
    """Return a socket that has asked for a stream, seen it begin, and reads no more."""
    peer = socket.socket()
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    peer.connect(("127.0.0.1", httpx.URL(url).port))
    peer.sendall(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
    await anyio.wait_readable(peer)
    assert peer.recv(12) == b"HTTP/1.1 200"
    return peer


async def leave_dead_turn(session):
    """Leave the log as a process does that is killed in the middle of a reply."""
    async with StateBus() as gone, gone.session(session.id).turn() as turn, turn.reply() as reply:
        await reply.text("Half")
        await session.restore(await turn.session.history())


async def run_node(node, script, *args):
    """Run a script of this folder, which must print JSON and no warning."""
    command = [node, str(ROOT / "tests" / "web" / script), *map(str, args)]
    with anyio.fail_after(120):
        done = await anyio.run_process(command, check=False)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return json.loads(done.stdout)
