"""One user reaches nothing of the other's, and a sign-out ends access."""

import contextlib
from hashlib import sha256

from statebus import StateBus
from statebus.web import create_app
from statebus.web._posts import POSTS
from tests.assistant.support import ask, button, chat_id, expect, row, second_tab, until

SECRET = "zanzibar"
HOLD_NO_DATA = {"/client.js", "/client.d.ts", "/copilotkit/info"}
LISTS = {
    "/sessions": "/sessions",
    "/watch/sessions": "/watch/sessions",
    "/search": f"/search?q={SECRET}",
}


def attempts(id, file, message, key):
    """For each route that names a session, requests that its owner could make."""
    session = f"/sessions/{id}"
    posts = {
        "messages": {"text": "Hi"},
        "edit": {"text": "Hi", "replaces": message},
        "regenerate": {},
        "switch": {"id": message},
        "withdraw": {"id": message},
        "approve": {"key": key},
        "deny": {"key": key},
        "result": {"key": key, "result": 1},
        "cancel": {},
    }
    assert posts.keys() == POSTS.keys()
    said = {"id": "new", "role": "user"}
    run = {"threadId": id, "runId": "r", "messages": [], "tools": [], "context": [], "state": {}}
    runs = [run, run | {"messages": [said | {"content": "Hi"}]}]
    chat = {"id": id, "messages": [said | {"parts": [{"type": "text", "text": "Hi"}]}]}
    agent = "/copilotkit/agent/default"
    return {
        "/sessions/{rest:path}": [
            *((session + end, None) for end in ("", "?seq=1", "/events")),
            (f"/sessions/-?id={id}", None),
            *((f"{session}/{verb}", body) for verb, body in posts.items()),
        ],
        "/attachments": [(f"/attachments?session={id}", {})],
        "/attachments/{id}": [(f"/attachments/{file}?session={id}", None)],
        "/ai-sdk": [
            ("/ai-sdk", chat | {"trigger": f"{t}-message"}) for t in ("submit", "regenerate")
        ],
        "/ai-sdk/{id:path}/messages": [
            (f"/ai-sdk/{id}/messages", None),
            (f"/ai-sdk/-/messages?id={id}", None),
        ],
        "/ai-sdk/{id:path}/stream": [(f"/ai-sdk/{id}/stream", None)],
        "/ag-ui": [("/ag-ui", body) for body in runs],
        "/copilotkit/agent/{agent}/run": [(f"{agent}/run", body) for body in runs],
        "/copilotkit/agent/{agent}/connect": [(f"{agent}/connect", run)],
        "/copilotkit/agent/{agent}/stop/{thread:path}": [(f"{agent}/stop/{id}", {})],
    }


def first_answer(client, path, body=None):
    """Return the status, and the body or a stream's first event."""
    with client.stream("GET" if body is None else "POST", f"/chat{path}", json=body) as response:
        if "event-stream" not in response.headers["content-type"]:
            return response.status_code, response.read().decode()
        return response.status_code, next(x for x in response.iter_lines() if x.startswith("data:"))


def test_no_route_gives_one_user_anything_of_the_others(servers):
    one, two = servers
    with one.client("alice") as alice, two.client("bob") as bob, two.client() as nobody:
        id = "alice.private"
        view = lambda id=id: alice.get(f"/chat/sessions/{id}").json()  # noqa: E731
        file = alice.post(f"/chat/attachments?session={id}&name=a.txt", content=SECRET).json()["id"]
        for body in (
            {"text": SECRET, "attachments": [file], "id": "first"},
            {"text": "Some research"},
            {"text": "An email"},
        ):
            alice.post(f"/chat/sessions/{id}/messages", json=body).raise_for_status()
        until(lambda: view()["status"] == "waiting" and view()["turn_id"] is None)
        until(lambda: alice.get(f"/chat/search?q={SECRET}").json()["hits"])
        before = view()
        (child,) = before["children"].values()
        child_before, key = view(child), before["open_calls"][0]["call"]["key"]

        login = f"login:{sha256(alice.cookies['token'].encode()).hexdigest()}"
        routes = {route.path for route in create_app(StateBus(), lambda *_: False).routes}
        assert routes == attempts(id, file, "first", key).keys() | LISTS.keys() | HOLD_NO_DATA
        for target in (id, child, login):
            for requests in attempts(target, file, "first", key).values():
                for path, body in requests:
                    for stranger in (bob, nobody):
                        assert first_answer(stranger, path, body)[0] == 403, path
                    if body is None and target == id:
                        assert first_answer(alice, path)[0] == 200, path
        for path in LISTS.values():
            assert id in first_answer(alice, path)[1]
            status, text = first_answer(bob, path)
            assert (status, "alice" in text, SECRET in text) == (200, False, False)
            assert first_answer(nobody, path)[0] == 403

        # Knowing a file's id does not bring it into a chat of one's own.
        assert first_answer(bob, f"/attachments/{file}?session=bob.own")[0] == 404
        borrowed = {"text": "Hi", "attachments": [file]}
        assert first_answer(bob, "/sessions/bob.own/messages", borrowed)[0] == 404
        for owner in (id, "bob.own"):
            url = f"{two.url}/chat/attachments/{file}?session={owner}"
            part = {"type": "file", "mediaType": "text/plain", "url": url}
            chat = {"id": "bob.own", "messages": [{"id": "m", "role": "user", "parts": [part]}]}
            assert first_answer(bob, "/ai-sdk", chat)[0] in (400, 404)
        assert (view(), view(child)) == (before, child_before)


def test_the_page_shows_nothing_of_the_other_users_chat(page, visit, servers):
    ask(page, "Mine alone")
    bobs = visit(servers[1], "bob")
    ask(bobs, "Hello")
    expect(row(bobs)).to_be_visible()
    bobs.goto(f"{servers[1].url}/#{chat_id(page)}")
    expect(bobs.get_by_role("alert")).to_have_text("This chat is not yours to open.")
    expect(bobs.locator("body")).not_to_contain_text("Mine alone")


def test_signing_out_ends_open_streams_on_every_worker(page, servers, hold):
    page.get_by_role("button", name="Tell me a story").click()
    hold.pid()
    id, other = chat_id(page), second_tab(page, servers[1])
    expect(row(other)).to_be_visible()
    paths = ["/watch/sessions", f"/sessions/{id}/events", f"/ai-sdk/{id}/stream"]
    with servers[1].client() as client, contextlib.ExitStack() as stack:
        client.cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
        streams = [stack.enter_context(client.stream("GET", f"/chat{path}")) for path in paths]
        assert [stream.status_code for stream in streams] == [200] * 3
        button(page, "Sign out").click()
        for tab in (page, other):
            expect(button(tab, "Continue as bob")).to_be_visible()
        for stream in streams:
            stream.read()  # It returns, though the reply is still held.
        assert [first_answer(client, path)[0] for path in paths] == [403] * 3
