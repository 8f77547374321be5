"""One node process that holds every test's tabs, and a scripted agent."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import anyio

from tests.engine.support import reached

QUIET = {"COPILOTKIT_TELEMETRY_DISABLED": "true", "DO_NOT_TRACK": "1", "SCARF_ANALYTICS": "false"}


async def agent(turn):
    """Do as the user's words say. `add` runs here, and other tools outside.

    "hold" waits mid-reply for the variable "go", "use a b" streams calls of those tools, and "set"
    sets the variable "plan". "pause" among the tools waits like "hold", after the calls before it.
    """
    tools = {"add": lambda n: f"sum {n + 1}"}
    async for window in turn.steps(tools, outside=["paint", "ring"]):
        last, words = window[-1], window[-1].text[:100].split()
        async with turn.reply() as reply:
            await reply.thinking("SECRET thought")
            await reply.text("re: ")
            for name in words[1:] if words[:1] == ["use"] else ():
                if name == "pause":
                    await hold_if_asked(turn, ["hold"])
                elif name != "hold":
                    await reply.start_call(name, "call_0")
                    await reply.arguments('{"n":')
                    await hold_if_asked(turn, words)
                    await reply.arguments(" 1}")
                    await reply.end_call()
            await hold_if_asked(turn, words)
            if words[:1] != ["use"]:
                await reply.text(
                    last.tool_results[-1].text if last.tool_results else " ".join(words)
                )
    if (await turn.snapshot()).messages[-1].text == "re: set":
        await turn.set_variable("plan", "the agent's")


async def hold_if_asked(turn, words):
    if "hold" in words:
        await reached(turn.session, lambda state: "go" in state.variables)


class Node:
    def __init__(self, path):
        self._command = [path, str(Path(__file__).with_name("tabs.mjs"))]
        self._process = None

    async def ask(self, *command):
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(self._command, env=os.environ | QUIET, **pipes)
        try:
            with anyio.fail_after(40):
                return await anyio.to_thread.run_sync(self._ask, command, abandon_on_cancel=True)
        except BaseException:
            self.close()  # Or its late answer would go to the next test.
            raise

    def _ask(self, command):
        process = self._process
        process.stdin.write(json.dumps(command).encode() + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    def close(self):
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._process = None


class Tab:
    """A warning of the client fails the test, unless it is about a request that was refused."""

    def __init__(self, node):
        self._node = node
        self._name = uuid.uuid4().hex

    async def start(self, method, *args):
        answer = await self._node.ask(self._name, method, *args)
        assert "error" not in answer, answer["error"]
        assert [text for text in answer["warnings"] if "HTTP 4" not in text] == []
        return answer.get("value")

    async def do(self, method, *args):
        await self.start(method, *args)
        return await self.done()

    async def done(self):
        await self.start("done")
        return await self.start("view")

    async def until(self, condition):
        with anyio.fail_after(30):
            while not condition(view := await self.start("view")):
                await anyio.sleep(0.01)
        return view

    async def rerun(self, messages):
        await self.start("setMessages", messages)
        return await self.do("run")


class Site:
    def __init__(self, node, url, bus, client):
        self.node, self.url, self.bus, self.client = node, url, bus, client
        self.session = bus.session("s")

    async def tab(self, **options):
        """Open a tab. CopilotKit's chat connects as it mounts, and so does this."""
        tab = Tab(self.node)
        await tab.start("open", self.url, options)
        await tab.start("run" if options.get("plain") else "connect")
        return tab

    async def loaded(self, **options):
        tab = await self.tab(**options)
        await tab.done()
        return tab

    async def texts(self):
        return [message.text for message in (await self.session.snapshot()).messages]


def said(view):
    return [message["content"] for message in view["messages"]]


def calls(view):
    found = [call for message in view["messages"] for call in message.get("toolCalls", ())]
    return [(call["function"]["name"], call["function"]["arguments"]) for call in found]
