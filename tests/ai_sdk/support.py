"""A scripted agent, and the node process in which the real clients run."""

import json
from collections import defaultdict
from urllib.parse import quote

import anyio

from statebus import Message, StateBus, current_tool
from statebus.plugins import Worker


class Agent:
    """Does what the user's words say. ``hold NAME`` stops a reply until ``gates[NAME]`` is set."""

    def __init__(self):
        self.gates = defaultdict(anyio.Event)
        self.paid = []
        self.replies = 0

    async def __call__(self, turn):
        await self.loop(turn)

    async def loop(self, turn):
        tools = {tool.__name__: tool for tool in (self.weather, self.pay, self.slow, self.broken)}
        async for window in turn.steps(tools, outside=["locate"]):
            async with turn.reply() as reply:
                await self._answer(reply, window[-1])

    async def _answer(self, reply, last):
        self.replies += 1
        verb, _, rest = last.text.partition(" ")
        if last.tool_results:
            await reply.text(f"Got {last.tool_results[-1].text}")
        elif verb == "call":
            await reply.thinking("A tool would help.")
            await reply.text("Let me see.")
            for name in rest.split():
                await reply.tool_call(name, {"amount": 100} if name == "pay" else {})
        elif verb in ("hold", "fail"):
            await reply.text("Half")
            if verb == "fail":
                raise RuntimeError("the key is sk-private")
            await self.gates[rest].wait()
            await reply.text(f" and {rest}")
        else:
            await reply.text(f"Re {last.text[:40]} #{self.replies}")

    async def weather(self):
        return {"celsius": 4}

    async def pay(self, amount):
        self.paid.append(amount)
        return f"paid {amount}"

    async def slow(self):
        child = await current_tool().child_session()
        await child.add_message(Message.user("Look into it"))
        await current_tool().progress("1 of 2")
        await self.gates["slow"].wait()
        return "done"

    async def broken(self):
        raise ValueError("no such city")


class Node:
    def __init__(self, process):
        self._process = process

    async def run(self, code, tab=None, **args):
        """Return the value of a JavaScript expression, in which ``args`` are variables."""
        self._process.stdin.write(json.dumps({"code": code, "tab": tab, "args": args}) + "\n")
        self._process.stdin.flush()
        answer = json.loads(await anyio.to_thread.run_sync(self._process.stdout.readline))
        assert "error" not in answer, answer["error"]
        return answer["value"]


class Tab:
    def __init__(self, node, name):
        self._node, self._name = node, name

    async def run(self, code, **args):
        return await self._node.run(code, self._name, **args)

    async def do(self, method, *args):
        """Call a method of ``useChat``, and wait for its requests and for React to show them."""
        await self.start(method, *args)
        await self.finish()

    async def start(self, method, *args):
        await self.run("void (tab.last = tab.chat[method](...args))", method=method, args=args)

    async def finish(self):
        await self.run("tab.last")
        await self.run("rendered(tab)")

    async def say(self, text, **fields):
        await self.do("sendMessage", {"text": text, **fields})

    async def shows(self, text):
        await self.run("until(() => JSON.stringify(tab.chat.messages).includes(text))", text=text)

    async def settles(self, text):
        await self.shows(text)
        await self.run("until(() => tab.chat.status === 'ready')")

    async def messages(self):
        return await self.run("tab.chat.messages")

    async def texts(self):
        return texts(await self.messages())

    async def error(self):
        return await self.run("tab.chat.error?.message")

    async def calls(self):
        return calls((await self.messages())[-1])


class Site:
    """An app under uvicorn, with ``session`` the one that its tabs show."""

    def __init__(self, node, bus, file, client, agent, id):
        self.node, self.bus, self.client, self.agent = node, bus, client, agent
        self.session = bus.session(id)
        self.path = f"/ai-sdk/{quote(id, safe='')}"
        self._file, self._tabs = file, 0

    async def tab(self, kind="plain", **options):
        """A plain tab only notes ``data-reload``. One of the kind "docs" acts on it."""
        self._tabs += 1
        args = [self._tabs, self.session.id, kind, options]
        await self.node.run("open(...args)", args=args)
        return Tab(self.node, self._tabs)

    async def history(self):
        """The loaded history, which both versions of the SDK must find valid."""
        response = await self.client.get(f"{self.path}/messages")
        assert response.status_code == 200, response.text
        if messages := response.json():
            for version in (6, 7):
                code = "sdks[version].validateUIMessages({messages}).then(() => null)"
                await self.node.run(code, version=version, messages=messages)
        return messages

    def worker(self):
        """Return a bus with a worker, for a site that has none."""
        return StateBus(self._file, plugins=[Worker(self.agent, drain=0)])

    async def stored(self):
        return [message.text for message in (await self.session.snapshot()).messages]

    async def reaches(self, condition):
        with anyio.fail_after(20):
            async with self.session.watch(lambda state: state) as states:
                while not condition(state := await anext(states)):
                    pass
        return state

    async def post(self, *messages, **fields):
        body = {"id": self.session.id, "messages": messages, "trigger": "submit-message"}
        return await self.client.post("/ai-sdk", json=body | fields)


def user(id, text):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


def texts(messages):
    return ["".join(p["text"] for p in m["parts"] if p["type"] == "text") for m in messages]


def calls(message):
    return [part for part in message["parts"] if "toolCallId" in part]


def chunks(response):
    assert response.status_code == 200, response.text
    *data, done = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    assert done == "[DONE]"
    return [json.loads(item) for item in data]
