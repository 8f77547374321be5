"""One server process sends a session's events to 1,000 clients, beside a plain sse-starlette app.

    python -m benchmarks.sse [--tiny]

Each sample has a fresh uvicorn, and the two subjects take turns. statebus commits each message to
the memory store, folds it and sends it with its patch; the peer encodes a small dict once and puts
it in a queue for each client. A message holds the time just before it was written. When paced,
every event is a write of its own to each client; in the burst a server may send several at once.
"""

import argparse
import asyncio
import json
import re
import resource
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import uvicorn
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from benchmarks._targets import Target
from statebus import Message, StateBus
from statebus.web import create_app

STAMP = re.compile(rb"<(\d+)>")
#: Seconds between paced events.
PACE = 0.2
#: Seconds after which a sample fails, and its server stops whatever became of this process.
DEADLINE = 120


class Size(NamedTuple):
    clients: int
    paced: int
    burst: int
    samples: int


FULL, TINY = Size(1000, 40, 40, 5), Size(20, 2, 10, 1)

WORK = "SSE to 1,000 clients"


def _beside_peer(figure, **bounds):
    work = f"{WORK}: {figure}"
    ours, theirs = (work, "statebus"), (work, "sse-starlette")
    return Target(f"{work}, against sse-starlette", ours, theirs, **bounds)


TARGETS = [
    _beside_peer("burst", must=1, at_least=True),
    _beside_peer("paced, p99 from commit to client", must=1),
    Target(f"{WORK}: memory a client", (f"{WORK}: memory a client", "statebus"), must=100),
]


def statebus_app():
    bus = StateBus()

    @asynccontextmanager
    async def lifespan(app):
        async with bus:
            yield

    async def publish(text):
        await bus.session("s").add_message(Message.assistant(text))

    return Mount("", create_app(bus, authorize=lambda *args: True)), publish, lifespan


def peer_app():
    queues = set()

    async def listen():
        queues.add(queue := asyncio.Queue())
        try:
            yield {"data": "{}"}
            while True:
                yield await queue.get()
        finally:
            queues.discard(queue)

    async def events(request):
        return EventSourceResponse(listen())

    async def publish(text):
        event = {"data": json.dumps({"type": "message_added", "text": text})}
        for queue in queues:
            queue.put_nowait(event)

    return Route("/sessions/s/events", events), publish, None


SUBJECTS = {"statebus": statebus_app, "sse-starlette": peer_app}


def serve(subject, descriptor):
    signal.alarm(DEADLINE)
    route, publish, lifespan = SUBJECTS[subject]()

    async def write(request):
        for _ in range(request.path_params["count"]):
            await publish(f"Otters hold hands while they sleep. <{time.monotonic_ns()}>")
            await asyncio.sleep(request.path_params["pause"])
        return Response()

    app = Starlette(routes=[Route("/{count:int}/{pause:float}", write), route], lifespan=lifespan)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server.run([socket.socket(fileno=descriptor)])


class Client(asyncio.Protocol):
    """Reads as cheaply as it can, so that the server is what is measured."""

    def __init__(self, delays):
        self.delays = delays
        self.rest = b""
        self.latest = 0
        self.greeted = asyncio.Event()

    def data_received(self, data):
        now, data = time.monotonic_ns(), self.rest + data
        self.rest = data[-24:]
        for stamp in map(int, STAMP.findall(data)):
            if stamp > self.latest:
                self.latest = stamp
                self.delays.append(now - stamp)
        if b"data:" in data:
            self.greeted.set()


async def get(port, path, delays):
    loop = asyncio.get_running_loop()
    transport, client = await loop.create_connection(lambda: Client(delays), "127.0.0.1", port)
    transport.write(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
    return transport, client


async def measure(port, server, size):
    delays, transports = [], []

    async def join(count):
        joined = [await get(port, "/sessions/s/events", delays) for _ in range(count)]
        for transport, client in joined:
            transports.append(transport)
            await client.greeted.wait()

    async def deliver(count, pause):
        """Return deliveries a second, by the clock and by the server's CPU time."""
        delays.clear()
        began, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
        transports.append((await get(port, f"/{count}/{pause}", []))[0])
        while len(delays) < count * size.clients:
            await asyncio.sleep(0.002)
        cpu = max(sum(server.cpu_times()[:2]) - cpu, 0.01)  # The clock ticks in hundredths.
        return len(delays) / (time.perf_counter() - began), len(delays) / cpu

    try:
        async with asyncio.timeout(DEADLINE):
            await join(1)
            before = server.memory_info().rss
            await join(size.clients - 1)
            await deliver(1, 0)  # To warm up.
            _, paced_cpu = await deliver(size.paced, PACE)
            percentiles = statistics.quantiles(delays, n=100, method="inclusive")
            burst, burst_cpu = await deliver(size.burst, 0)
            memory = (server.memory_info().rss - before) / (size.clients - 1) / 1000
    finally:
        for transport in transports:
            transport.close()
        await asyncio.sleep(0)
    return {
        ("burst", "deliveries/s"): burst,
        ("burst, by server CPU time", "deliveries/s"): burst_cpu,
        ("paced, by server CPU time", "deliveries/s"): paced_cpu,
        ("paced, p50 from commit to client", "ms"): percentiles[49] / 1e6,
        ("paced, p99 from commit to client", "ms"): percentiles[98] / 1e6,
        ("memory a client", "KB"): memory,
    }


def sample(subject, size):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        command = [sys.executable, "-m", "benchmarks.sse", "--serve", subject]
        command.append(str(listener.fileno()))
        root = Path(__file__).parent.parent
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=root) as server:
            try:
                port = listener.getsockname()[1]
                return asyncio.run(measure(port, psutil.Process(server.pid), size))
            finally:
                server.kill()


def run(tiny: bool) -> list[dict]:
    size = TINY if tiny else FULL
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, size.clients + 200), hard))
    samples = defaultdict(list)
    for _ in range(size.samples):
        for subject in SUBJECTS:
            for (work, unit), value in sample(subject, size).items():
                samples[f"{WORK}: {work}", subject, unit].append(value)
    return [
        {"work": work, "subject": subject, "unit": unit, "samples": values}
        for (work, subject, unit), values in sorted(samples.items())
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve[0], int(options.serve[1]))
        return
    for row in run(options.tiny):
        values = row["samples"]
        figure = f"{statistics.median(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})"
        print(f"{row['work']:56} {row['subject']:14} {figure} {row['unit']}")


if __name__ == "__main__":
    main()
