"""A second process with a `Worker`, whose agent does next to nothing. It drains on SIGTERM.

The processes compare readings of the monotonic clock, which the whole machine shares.
"""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks._measure import expect, now, texts
from statebus import StateBus, Turn
from statebus.plugins import Worker

#: The agent answers in a session with this prefix. In any other it calls a tool, for ever.
CHAT = "chat-"
_ANSWER = texts(1)[0]
_TOOL_SECONDS = 0.2


class Process:
    """A report has ``began``, when the agent was called for each session since the last report, and
    ``worked``, when its latest step was done. Both are kept only by a ``timed`` worker.
    """

    def __init__(self, child: asyncio.subprocess.Process) -> None:
        self._child = child

    async def report(self, turns: int, seconds: float = 0) -> dict[str, Any]:
        """Wait until that many turns have begun in all, then measure ``cpu`` for some seconds."""
        self._child.stdin.write(f"{turns} {seconds}\n".encode())
        report = await self.read()
        expect("turns begun", report["turns"], turns)
        return report

    async def stop(self) -> dict[str, Any]:
        """Send SIGTERM, and return the last report."""
        self._child.terminate()
        report = await self.read()
        expect("the worker's exit status", await asyncio.wait_for(self._child.wait(), 30), 0)
        return report

    async def read(self) -> dict[str, Any]:
        line = await self._child.stdout.readline()
        expect("the worker is alive", bool(line), True)
        report = json.loads(line)
        expect("errors in the worker", report["errors"], [])
        return report


@asynccontextmanager
async def worker(target: str, *, timed: bool = False) -> AsyncIterator[Process]:
    pipe, words = asyncio.subprocess.PIPE, [target, "timed" if timed else ""]
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, *words, stdin=pipe, stdout=pipe, limit=2**26
    )
    try:
        process = Process(child)
        await process.read()
        yield process
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


def _resident_megabytes() -> float:
    if sys.platform == "darwin":
        kib = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
    else:
        kib = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kib) * 1024 / 1e6


class _Agent:
    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self.turns = 0
        self.errors: list[str] = []
        self._began: dict[str, float] = {}
        self._worked: dict[str, float] = {}

    async def run(self, turn: Turn) -> None:
        async def wait() -> str:
            await asyncio.sleep(_TOOL_SECONDS)
            self._note(self._worked, turn)
            return "done"

        self._note(self._began, turn)
        self.turns += 1
        async for _ in turn.steps({"wait": wait}, max_steps=None):
            async with turn.reply() as reply:
                if turn.session.id.startswith(CHAT):
                    await reply.text(_ANSWER)
                else:
                    await reply.tool_call("wait")
                self._note(self._worked, turn)

    def _note(self, times: dict[str, float], turn: Turn) -> None:
        if self._timed:
            times[turn.session.id] = time.monotonic()

    def report(self, **more: float) -> None:
        times = {"began": self._began, "worked": self._worked, "resident": _resident_megabytes()}
        print(json.dumps({"turns": self.turns, "errors": self.errors, **times, **more}), flush=True)
        self._began = {}


async def _answer_requests(agent: _Agent) -> None:
    requests = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(requests)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    agent.report()
    while request := await requests.readline():
        turns, seconds = map(float, request.split())
        while agent.turns < turns:
            await asyncio.sleep(0.01)
        began, used = now(), time.process_time()
        await asyncio.sleep(seconds)
        agent.report(cpu=(time.process_time() - used) / (now() - began) * 100)


async def _serve(target: str, timed: str) -> None:
    agent = _Agent(bool(timed))
    async with StateBus(
        target,
        plugins=[Worker(agent.run)],
        on_error=lambda error, _: agent.errors.append(repr(error)),
    ):
        requests = asyncio.create_task(_answer_requests(agent))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, requests.cancel)
        await asyncio.wait([requests])
    agent.report()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
