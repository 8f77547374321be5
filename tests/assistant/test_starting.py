"""The one command, and the setting for a real model."""

import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.assistant.support import (
    EXAMPLE,
    Server,
    button,
    environment,
    expect,
    replies,
    row,
    say,
)

KEY = "made-up-key"
MARKDOWN = (
    "**Sent.** <script>window.hit=1</script> <img src=x onerror=window.hit=1> "
    "[link](javascript:window.hit=1) ![picture](/leak)\n\n| a |\n|---|\n| b |"
)


class Completions(BaseHTTPRequestHandler):
    """The Chat Completions API, with a model that asks to send an email and then reports."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers["authorization"], body))
        last = body["messages"][-1]
        if self.server.is_refusing:
            return self.answer(401, "application/json", '{"error": {"message": "Wrong key."}}')
        if last["role"] == "tool":
            deltas, reason = [{"content": MARKDOWN[:20]}, {"content": MARKDOWN[20:]}], "stop"
        else:
            arguments = json.dumps({"to": "a@example.com", "subject": "Hi", "body": "Hello"})
            function = {"name": "send_email", "arguments": arguments}
            call = {"index": 0, "id": "call_1", "type": "function", "function": function}
            deltas, reason = [{"tool_calls": [call]}], "tool_calls"
        choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": reason}]
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": body["model"]}
        frames = [json.dumps(chunk | {"choices": [{"index": 0} | one]}) for one in choices]
        text = "".join(f"data: {frame}\n\n" for frame in [*frames, "[DONE]"])
        return self.answer(200, "text/event-stream", text)

    def answer(self, status, media_type, text):
        self.send_response(status)
        self.send_header("content-type", media_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.requests, server.is_refusing = [], True
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_one_command_bundles_the_page_and_a_setting_gives_it_a_real_model(
    bundle, visit, provider, tmp_path
):
    copy = tmp_path / "examples" / "assistant"
    shutil.copytree(EXAMPLE, copy, ignore=shutil.ignore_patterns("node_modules", "dist"))
    (copy / "node_modules").symlink_to(EXAMPLE / "node_modules")
    url = f"http://127.0.0.1:{provider.server_port}/v1"
    settings = {"ASSISTANT_MODEL": "tiny", "OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": url}
    with Server(tmp_path, ["examples.assistant"], **settings) as server:
        assert (copy / "dist" / "main.js").exists()
        page = visit(server)
        say(page, "Write to a")
        expect(page.get_by_role("alert")).to_contain_text("Wrong key.")
        expect(row(page)).to_contain_text("Failed")
        provider.is_refusing = False
        button(page, "Try again").click()
        page.get_by_role("textbox", name="subject").fill("Edited")
        button(page, "Approve").click()
        expect(replies(page).get_by_role("cell")).to_have_text("b")

        expect(page.locator(".markdown strong")).to_have_text("Sent.")
        expect(replies(page)).to_contain_text("<script>window.hit=1</script>")
        expect(replies(page).locator("script, img, [href^=javascript]")).to_have_count(0)

    path, authorization, body = provider.requests[-1]
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "tiny")
    assert [message["role"] for message in body["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert "Sent “Edited” to a@example.com" in body["messages"][-1]["content"]
    required = {
        t["function"]["name"]: t["function"]["parameters"]["required"] for t in body["tools"]
    }
    assert required == {
        "send_email": ["to", "subject", "body"],
        "timer": ["seconds"],
        "research": ["question"],
    }


def test_without_node_the_command_says_what_to_install(tmp_path):
    command, env = [sys.executable, "-m", "examples.assistant"], environment(PATH=str(tmp_path))
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("The page is bundled with Node.js. Install version 20")
