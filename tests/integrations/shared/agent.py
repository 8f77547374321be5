"""A framework's agent in a process of its own, which makes one run for each line that it reads."""

import asyncio
import contextlib
import importlib
import json
import subprocess
import sys

import anyio

from statebus import StateBus
from tests.conftest import ROOT
from tests.integrations.script import Outcome, Script

#: Each adapter, and the packages that its driver needs.
FRAMEWORKS = {"pydantic_ai": "pydantic_ai", "langgraph": "langchain", "openai_agents": "agents"}
#: A killed process keeps the session for this many seconds.
LEASE = 1.5


def driver_of(framework):
    return importlib.import_module(f"tests.integrations.{framework}.driver").Driver


class Agent:
    def __init__(self, process):
        self._process = process

    def start(self, session_id, text, how="async"):
        self._process.stdin.write(json.dumps([session_id, text, how]) + "\n")
        self._process.stdin.flush()

    async def outcome(self):
        line = await anyio.to_thread.run_sync(self._process.stdout.readline, abandon_on_cancel=True)
        assert line, "the agent's process has ended; see its error output"
        return Outcome(*json.loads(line))

    async def run(self, session_id, text, how="async"):
        self.start(session_id, text, how)
        return await self.outcome()

    def kill(self):
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def agent_process(framework, store, script):
    command = [sys.executable, "-m", __name__, framework, str(store), str(script.folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            yield Agent(process)
        finally:
            process.kill()


def main(framework, store, folder):
    driver = driver_of(framework)(StateBus(store, lease=LEASE), Script(folder))
    for line in sys.stdin:
        session_id, text, how = json.loads(line)
        if how == "sync":
            outcome = driver.run(session_id, text)
        else:
            outcome = asyncio.run(driver.arun(session_id, text))
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
