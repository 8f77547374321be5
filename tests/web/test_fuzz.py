"""Valid requests with a part spoiled, against every route. STATEBUS_LONG=1 sends many more.

Each gets a 2xx, or a 4xx with a reason. None shows what is hidden, or spoils a session's window.
"""

import copy
import json
import random
from typing import NamedTuple
from urllib.parse import quote, unquote, urlencode

import anyio
import pytest

from statebus import Message, MessageWindow, Plugin, Rule, Source, guard
from statebus.errors import RefusedError
from statebus.plugins import Catalog, Worker
from statebus.plugins._catalog import finder_of
from statebus.web import Show, create_app
from statebus.web._inspector._app import Chat, inspector_app
from tests.engine.support import DEADLINE, LONG, reached
from tests.runs.support import Counted, Model
from tests.web.support import anyone
from tests.window.checker import check, check_requests

pytestmark = [pytest.mark.anyio, *[pytest.mark.timeout(1800)] * LONG]

ROUNDS = 1000 if LONG else 20
HIDDEN = "xyzzy"
WAITING = {"submitted", "asking"}
PNG = "iVBORw0KGgo="
TEXTS = [
    *(
        "",
        " ",
        "\0",
        "\ud800",
        "a\nb",
        "\u2028",
        "é🦦",
        "x" * 5000,
        "..",
        "-",
        "/",
        "%",
        "[",
        "'\"",
    ),
    *("0", "-1", "1e3", "9" * 18, "9" * 30, "²", "a.1", "__proto__", "banned", "secret"),
    *(":reply", ":thinking", ":result0", "data:", "data:,", "data:;base64,é", "http://["),
    *("user", "assistant", "system", "tool", "text", "file", "image", "url", "data", "a/b; é"),
    *("steer", "interrupt", "cancelled", "waiting", "regenerate-message", "submit-message"),
    *("approval-responded", "output-available", "output-error", "output-denied", "step-start"),
]
#: These stand for JSON that Python does not write.
RAW = {"HUGE": "1e999", "DEEP": "[" * 990 + "]" * 990, "NESTED": '{"a":' * 300 + "1" + "}" * 300}
VALUES = [None, True, False, 0, -1, 1.5, 2**64, 10**400, [], {}, [None], [[]], [{}], {"": {}}, *RAW]
VALUES += [
    {"$int": "x"},
    {"$bytes": "AA=="},
    {"$decimal": "1"},
    {"\ud800": 1},
    [{"type": "text", "text": " "}],
]
HEADERS = ["host", "origin", "content-type", "content-length", "content-encoding", "last-event-id"]


class Censor(Plugin):
    @guard
    def check(self, session_id, message):
        if "banned" in message.text:
            raise RefusedError("not here")
        return message.replace(content="#") if message.text == "secret" else message


class Asked(NamedTuple):
    method: str
    path: str
    query: dict = {}  # noqa: RUF012
    body: object = None
    headers: dict = {}  # noqa: RUF012


async def ask(app, asked):
    """Return the status and the body. A stream that stays open is left after a moment."""
    body = asked.body
    if not isinstance(body, bytes):
        text = "" if body is None else json.dumps(body)
        for name, raw in RAW.items():
            text = text.replace(f'"{name}"', raw)
        body = text.encode()
    headers = {"host": "localhost", "content-type": "application/json"} | asked.headers
    scope = {
        "type": "http",
        "method": asked.method,
        "server": ("localhost", 80),
        "path": unquote(asked.path),
        "raw_path": asked.path.encode(),
        "query_string": urlencode(asked.query, errors="surrogatepass").encode(),
        "headers": [(k.encode(), v.encode(errors="replace")) for k, v in headers.items()],
    }
    incoming, sent, begun = [{"type": "http.request", "body": body}], [], anyio.Event()

    async def receive():
        if incoming:
            return incoming.pop()
        await begun.wait()
        await anyio.sleep(0.05)
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)
        begun.set()

    with anyio.fail_after(DEADLINE):
        await app(scope, receive, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def spoiled(rng, asked, ids):
    def text():
        return rng.choice(rng.choice([TEXTS, TEXTS, ids]))

    asked = copy.deepcopy(asked)
    kind = rng.choice(["body"] * 12 * isinstance(asked.body, dict) + ["query", "header", "path"])
    if kind == "header":
        return asked._replace(headers=asked.headers | {rng.choice(HEADERS): text()})
    if kind == "path" and not asked.query:
        parts = asked.path.split("/")
        parts[rng.randrange(1, len(parts))] = quote(text(), errors="surrogatepass") or "x"
        return asked._replace(path="/".join(parts))
    if kind != "body":
        return asked._replace(query=asked.query | {rng.choice([*asked.query, "id"]): text()})
    if not (everywhere := list(places(asked.body))):
        return asked
    (holder, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    match rng.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, copy.deepcopy(rng.choice(holder)))
        case 2:
            holder[key] = copy.deepcopy(other[other_key])
        case 3 | 4 if isinstance(holder[key], str):
            holder[key] = text()
        case _:
            holder[key] = copy.deepcopy(rng.choice(VALUES))
    return asked


class Scene:
    """A session with a hidden message, a file, a branch, and perhaps two calls that wait."""

    async def set_up(self, app, session, waits):
        self.id, self.session = session.id, session
        await session.set_permissions([Rule("ask", "pay")])
        await session.set_variable("private", HIDDEN)
        await session.add_message(Message.user(HIDDEN, id="app", source=Source("system")))
        self.file = await session.attach(b"Notes", media_type="text/plain")
        await session.add_message(Message.user(["One", self.file], id="one"))
        await session.add_message(Message.assistant("Old", id="old"))
        await session.rewind("one")
        await session.add_message(Message.assistant("New", id="new"))
        self.pay, self.locate, self.last = "new:0", "new:1", "one"
        if waits:
            body = {"text": "use locate pay", "id": "two"}
            await ask(app, Asked("POST", f"/sessions/{self.id}/messages", {}, body))
            state = await reached(session, lambda s: {r.status for r in s.open_calls} == WAITING)
            (self.locate, self.pay), self.last = (r.call.key for r in state.open_calls), "two"
        self.ids = ["app", "one", "old", "new", "two", "one:reply", "two:reply", self.id]
        self.ids += [self.pay, self.locate, self.file.id]
        self.url = f"http://localhost/attachments/{self.file.id}?session={self.id}"
        self.app = app

    async def native(self):
        said = {"text": "Hi", "id": "n", "attachments": [self.file.id]}
        seen = {"last_seen": self.last, "seen": ["one", "two"]}
        bodies = {
            "messages": said | {"mode": None},
            "edit": said | seen | {"replaces": "one"},
            "regenerate": seen | {"id": "new"},
            "switch": seen | {"id": "old"},
            "withdraw": {"id": "two"},
            "result": {"key": self.locate, "result": {"city": ["Oslo"]}, "is_error": False},
            "approve": {"key": self.pay, "input": {"n": 2}, "remember": True},
            "deny": {"key": self.pay, "reason": "No", "remember": True},
            "cancel": {"turn_id": "two"},
        }
        return [Asked("POST", f"/sessions/{self.id}/{v}", {}, body) for v, body in bodies.items()]

    async def reads(self):
        page, session = {"limit": "2", "status": "idle", "after": ""}, {"session": self.id}
        return [
            Asked("GET", "/sessions", page),
            Asked("GET", "/watch/sessions", page),
            Asked("GET", "/search", {"q": "one", "tool": "", "role": "user", "limit": "2"}),
            Asked("GET", f"/sessions/{self.id}", {"limit": "2", "before": "3", "seq": "5"}),
            Asked("GET", f"/sessions/{self.id}/events", {"after": "1"}),
            Asked("GET", f"/attachments/{self.file.id}", session),
            Asked("POST", "/attachments", session | {"name": "a.txt"}, b"Notes"),
            Asked("GET", f"/ai-sdk/{self.id}/messages", {"before": self.last}),
            Asked("GET", f"/ai-sdk/{self.id}/stream"),
        ]

    async def ai_sdk(self):
        old = json.loads((await ask(self.app, Asked("GET", f"/ai-sdk/{self.id}/messages")))[1])
        parts = [
            {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG}"},
            {"type": "file", "mediaType": "text/plain", "url": self.url, "filename": "a.txt"},
            {"type": "text", "text": "Hi"},
        ]
        new, settled = {"id": "n", "role": "user", "parts": parts}, copy.deepcopy(old[-1])
        for part in settled["parts"]:
            if part.get("toolCallId") == self.pay:
                part.update(state="approval-responded", approval={"approved": True})
            elif part.get("toolCallId") == self.locate:
                part.update(state="output-available", output={"city": "Oslo"})
        tools = {"locate": {"description": "Finds", "parameters": {"type": "object"}}}
        bodies = [
            {"messages": [old[0], new], "mode": None},
            {"messages": [settled, new], "tools": tools},
            {"messages": [new | {"id": "one"}], "messageId": "one", "seen": self.ids[:5]},
            {"messages": old[:1], "trigger": "regenerate-message", "seen": self.ids[:5]},
            {"messages": [settled], "messageId": settled["id"], "inputs": {self.pay: {"n": 2}}},
            {"messages": [settled]},
        ]
        return [Asked("POST", "/ai-sdk", {}, {"id": self.id} | body) for body in bodies]

    async def ag_ui(self):
        mark = {"statebus": {"lastSeen": self.last, "variables": {"plan": "0"}}}
        one = {"id": "one", "role": "user", "content": "Uno", "metadata": mark}
        content = [
            {"type": "text", "text": "Hi"},
            {"type": "image", "source": {"type": "data", "value": PNG, "mimeType": "image/png"}},
            {"type": "document", "source": {"type": "data", "value": "SGk=", "mimeType": "a/b"}},
            {"type": "document", "source": {"type": "url", "value": self.url}},
        ]
        new = {"id": "n", "role": "user", "content": content}
        called = {"id": "c", "role": "assistant", "toolCalls": [{"id": self.locate}]}
        result = {"id": "r", "role": "tool", "toolCallId": self.locate, "content": content[:2]}
        answer = {"interruptId": self.pay, "payload": {"approved": True, "editedArgs": {"n": 2}}}
        tools = [{"name": "locate", "description": "Finds", "parameters": {"type": "object"}}]
        bodies = [
            {"messages": [new], "forwardedProps": {"mode": None}},
            {"messages": [called, new | {"content": "Hi"}], "tools": tools, "state": {"plan": [1]}},
            {
                "messages": [one],
                "state": {"plan": 1},
                "context": [{"description": "", "value": ""}],
            },
            {"messages": [one | {"content": [{"type": "text", "text": "One"}, content[3]]}]},
            {"messages": [one, {"id": "new", "role": "assistant"}, new | {"content": "Hi"}]},
            {"messages": [result], "resume": [answer]},
        ]
        run, agent = {"threadId": self.id, "runId": "r"}, "/copilotkit/agent/default"
        return [
            *(
                Asked("POST", path, {}, run | b)
                for path in ("/ag-ui", f"{agent}/run")
                for b in bodies
            ),
            Asked("POST", f"{agent}/connect", {}, run | bodies[2]),
            Asked("POST", f"{agent}/stop/{self.id}", {}, {"runId": "r"}),
        ]

    async def inspector(self):
        place, found = {"id": self.id, "seq": "6"}, {"q": "one", "status": "idle"}
        queries = {
            "watch/sessions": {"limit": "2", "status": "idle"},
            "previews": {"id": self.id},
            "named": found,
            "search": found | {"tool": ""},
            "approvable": {"id": self.id},
            "chart": {"id": self.id},
            "state": place | {"branch": "one", "before": "2", "limit": "2"},
            "log": place | {"head": "6"},
        }
        token = {"authorization": "Bearer token"}
        return [
            *(Asked("GET", f"/inspect/{name}", q, None, token) for name, q in queries.items()),
            Asked("POST", "/inspect/fork", place, {"new_id": f"{self.id}-fork"}, token),
        ]


async def fuzz(bus, app, routes, tried=None):
    statuses = set()
    for seed in range(ROUNDS):
        rng, scene = random.Random(f"{routes} {seed}"), Scene()
        await scene.set_up(app, bus.session(f"s{seed}"), waits=rng.random() < 0.7)
        valid = await getattr(scene, routes)()
        for asked in rng.choices(valid, k=4):
            for _ in range(rng.choice([1, 1, 2])):
                asked = spoiled(rng, asked, scene.ids)
            try:
                status, body = await ask(tried or app, asked)
                assert 200 <= status < 300 or (400 <= status < 500 and body)
                assert tried or HIDDEN.encode() not in body
                window = MessageWindow(None, None).select(await scene.session.snapshot())
                check(window)
                check_requests(await scene.session.load_attachments(window))
            except Exception as error:
                error.add_note(f"seed {seed}: {asked!a:.2000}")
                raise
            statuses.add(status // 100)
        await scene.session.cancel()
    assert statuses == {2, 4}


def agent():
    return Model({"pay": Counted()}, outside=["locate"])


@pytest.mark.parametrize("routes", ["native", "reads", "ai_sdk", "ag_ui"])
@pytest.mark.parametrize("inbox", [True, False], ids=["inbox", "handler"])
async def test_a_spoiled_request_is_served_or_refused_with_a_reason(open_bus, routes, inbox):
    async def handler(turn, *message_and_request):
        await agent()(turn)

    catalog, workers = Catalog(), [Worker(agent(), drain=0.1)] * inbox
    bus = await open_bus(plugins=[Censor(), *workers, *[catalog] * (routes == "reads")])
    handlers = {"on_message": handler, "on_resume": handler, "if_busy": "interrupt"}
    app = create_app(
        bus,
        anyone,
        show=Show(variables=["plan"]),
        catalog=catalog if routes == "reads" else None,
        client_variables=True,
        max_upload=1000,
        **{"inbox": True} if inbox else handlers,
    )
    await fuzz(bus, app, routes)


async def test_so_is_one_to_the_inspector(open_bus):
    bus = await open_bus(plugins=[Worker(agent(), drain=0.1)])
    async with finder_of(bus) as finder:
        inspector = inspector_app(bus, finder, "token", Chat("demo", []))
        await fuzz(bus, create_app(bus, anyone, inbox=True), "inspector", inspector)


async def test_a_pages_state_that_is_nested_too_deeply_is_refused(open_bus):
    shared = {"show": Show(variables=True), "client_variables": True}
    app = create_app(await open_bus(), anyone, inbox=True, **shared)
    body = {"threadId": "s", "runId": "r", "state": {"plan": "DEEP"}}
    status, reason = await ask(app, Asked("POST", "/copilotkit/agent/default/run", {}, body))
    assert status == 400 and b"nested" in reason
