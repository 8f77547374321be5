import asyncio
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from statebus import StateBus
from tests.conftest import ROOT
from tests.plugins.support import until

WORKER = """
import sys
from statebus.blocking import StateBus
from statebus_webhook import Webhook

with StateBus(sys.argv[1], plugins=[Webhook()], lease=0.5, on_error=lambda *_: None):
    sys.stdin.read()
"""


class Receiver(BaseHTTPRequestHandler):
    """Refuses the first post. Kills the worker after it has a notice, but before it answers."""

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            if is_refused := server.refused is None:
                server.refused = body
            else:
                server.posts.append((self.headers["Idempotency-Key"], body))
                if server.victim is not None and len(server.posts) >= server.kill_at:
                    server.victim.kill()
                    server.victim = None
                    return
        self.send_response(503 if is_refused else 204)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.lock, server.posts, server.refused, server.victim = threading.Lock(), [], None, None
        server.handle_error = lambda *_: None  # A killed worker hangs up in mid-request.
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_every_notice_arrives_through_kills_and_a_repeat_has_the_same_key(receiver, tmp_path):
    store, turns = tmp_path / "bus.db", set()
    env = os.environ | {
        "WEBHOOK_URL": f"http://127.0.0.1:{receiver.server_port}/",
        "NO_PROXY": "127.0.0.1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples" / "titler")]),
    }

    def worker():
        command = [sys.executable, "-c", WORKER, store]
        return subprocess.Popen(command, env=env, stdin=subprocess.PIPE)

    def arrived():
        return {(body["session_id"], body["turn_id"]) for _, body in list(receiver.posts)}

    async def talk(bus, lap):
        for n in range(12):
            async with bus.session(f"猫 {n % 4}").turn(id=f"{lap}-{n}"):
                turns.add((f"猫 {n % 4}", f"{lap}-{n}"))
        await bus.session("猫 0").fork(f"fork {lap}")

    async def main():
        with worker() as first:  # It adds the name, and leaves when its input ends.
            pass
        assert first.returncode == 0
        async with StateBus(store) as bus:
            for lap in range(4):
                await talk(bus, lap)
                with worker() as doomed:
                    receiver.kill_at, receiver.victim = len(receiver.posts) + 5, doomed
                    await until(lambda: doomed.poll() is not None)
                assert doomed.returncode == -9
            with worker():
                async with asyncio.timeout(30):
                    while (await bus.subscriber("webhook").info()).lag:
                        await asyncio.sleep(0.05)

    asyncio.run(main())
    assert arrived() == turns
    notices = {(key, json.dumps(body)) for key, body in receiver.posts}
    assert len(notices) == len({key for key, _ in notices}) == len(turns)
    assert len(receiver.posts) >= len(turns) + 4
