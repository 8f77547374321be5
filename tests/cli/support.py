"""Running the command as a user does: in a process of its own."""

import asyncio
import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

from statebus import StateBus

COMMAND = [sys.executable, "-m", "statebus"]


def environment(**more):
    inherited = {key: value for key, value in os.environ.items() if key != "STATEBUS_STORE"}
    return inherited | {"PYTHONPATH": str(Path(__file__).parents[2])} | more


def statebus(folder, *args, status=0, stdin=None, **env):
    done = subprocess.run(
        [*COMMAND, *map(str, args)],
        cwd=folder,
        env=environment(**env),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@contextlib.contextmanager
def started(folder, *args, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [*COMMAND, *map(str, args)]
    env = environment(TERM="xterm", COLUMNS="100")
    with subprocess.Popen(command, cwd=folder, env=env, encoding="utf-8", **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def on_a_terminal(folder, *args):
    """Return all that a command which succeeds writes to a terminal."""
    screen, terminal = pty.openpty()
    with started(folder, *args, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 65536):
                shown += chunk
        os.close(screen)
        assert process.wait() == 0, shown
    return shown.decode()


def with_bus(store, work):
    async def run():
        async with StateBus(store) as bus:
            return await work(bus)

    return asyncio.run(run())


def state_of(store, session_id):
    return with_bus(store, lambda bus: bus.session(session_id).snapshot())
