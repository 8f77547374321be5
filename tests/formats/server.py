"""A loopback server that streams replies like the four APIs, and refuses a broken history."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.streams import REPLIES
from tests.formats.support import CHECKS

ROUTES = {
    "/v1/messages": anthropic,
    "/v1/chat/completions": openai_chat,
    "/v1/responses": openai_responses,
    "/v1/models/test:streamGenerateContent?alt=sse": gemini,
}
#: Every round uses the same ids, as some servers do.
CALLS = [("c1", "local_time", {"zone": "UTC"}), ("c2", "local_time", {"zone": "No/Where"})]


class Handler(BaseHTTPRequestHandler):
    """Answers a user's text with two calls, and results with text.

    "Break" drops the line near the end. "Stall" sends only comments there, until the client leaves.
    """

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        module = ROUTES[self.path]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            CHECKS[module](body)
        except AssertionError as error:
            self.send(400, "application/json", json.dumps({"error": {"message": str(error)}}))
            return
        self.server.requests.append(body)
        self.server.clients.add(self.client_address)
        last = json.dumps((body.get("messages") or body.get("contents") or body["input"])[-1])
        number = len(self.server.requests)
        answered = any(key in last for key in ("tool_use_id", "call_id", "functionResponse"))
        events = REPLIES[module](
            *([f"Answer {number}."] if answered else [f"Wait {number}.", *CALLS])
        )
        frames = [f"data: {json.dumps(event)}\n\n" for event in events]
        if module is openai_chat:
            frames.append("data: [DONE]\n\n")
        elif module is not gemini:
            frames = [
                f"event: {e['type']}\n{frame}" for e, frame in zip(events, frames, strict=True)
            ]
        end = frames[-2:] if module is gemini else frames[-4:]
        lost = len("".join(end)) if "Break" in last or "Stall" in last else 0
        self.send(200, "text/event-stream", "".join(frames), lost)
        if "Stall" in last:
            self.stall()

    def stall(self):
        try:
            for _ in range(200):
                self.wfile.write(b":")
                time.sleep(0.1)
        except ConnectionError:
            self.server.client_left.set()

    def send(self, status, content_type, text, lost=0):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text[: len(text) - lost].encode())
        self.close_connection = bool(lost)

    def log_message(self, *args):
        pass


@contextmanager
def model_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.clients = [], set()
        server.client_left = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
