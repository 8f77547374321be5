"""The real commands, each in a process of its own."""

import contextlib
import os
import re
import subprocess
import sys
import time

from tests.conftest import ROOT
from tests.web.support import until

_MAIN = """
import sys
sys.modules.update(dict.fromkeys({}))
{}
from statebus.cli import main
main()
"""
#: Has the demo's story wait after its first sentence, for as long as the file ``hold`` exists.
HOLDS_STORY = """
import os, anyio, statebus
write = statebus.Reply.text
async def text(reply, piece, part=None):
    await write(reply, piece, part)
    while piece == "logbook. " and os.path.exists("hold"):
        await anyio.sleep(0.02)
statebus.Reply.text = text
"""


class Command:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        """Standard output and standard error so far."""
        return self._log.read_text(encoding="utf-8", errors="replace")

    async def prints(self, text):
        await until(lambda: self.process.poll() is not None or text in self.output, 60)
        assert text in self.output

    async def url(self):
        await self.prints("?token=")
        await until(lambda: re.search(r"http://\S+\s", self.output))
        return re.search(r"http://\S+", self.output)[0]

    async def status(self):
        await until(lambda: self.process.poll() is not None, 60)
        return self.process.returncode

    async def stop(self, how):
        """Return the seconds that it took."""
        began = time.monotonic()
        self.process.send_signal(how)
        await self.status()
        return time.monotonic() - began


@contextlib.contextmanager
def running(folder, *args, without=(), prelude="", **env):
    """Start ``statebus ARGS`` in a folder, as if the packages in ``without`` were not installed."""
    launch = ["-c", _MAIN.format(without, prelude)] if without or prelude else ["-m", "statebus"]
    inherited = {name: value for name, value in os.environ.items() if name != "STATEBUS_STORE"}
    log = folder / f"output-{time.monotonic_ns()}.txt"
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, *launch, *map(str, args)],
            cwd=folder,
            env=inherited | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"} | env,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        yield Command(process, log)
    finally:
        process.kill()
        process.wait()


async def state_where(session, test):
    """Return the first state, from now on, that passes a test."""
    async with session.watch(lambda state: state) as states:
        while not test(state := await anext(states)):
            pass
        return state
