"""Throwaway servers on loopback, and a proxy that cuts their connections.

The ``postgres_server`` and ``redis_server`` fixtures are shared by a whole run, and ``.url()``
names a fresh store on them. A test that restarts a server starts its own: ``with Redis() as r``.
"""

import contextlib
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

import pytest

HOST = "127.0.0.1"
PASSWORD = "throwaway-Secret-7"


def free_port():
    """Pick one below the ephemeral range, so no client takes it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port


def program(name, package):
    folders = [os.environ.get("PATH", ""), "/usr/sbin"]
    folders += sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        pytest.skip(f"needs {name}: install the {package} package")
    return found


def unprivileged():
    """Return the Popen arguments that drop root, which PostgreSQL and PgBouncer refuse."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Server:
    """A child process with a folder and a port of its own, for the length of a ``with`` block."""

    ready = ""
    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    def __enter__(self):
        self.port = free_port()
        self.process = None
        self.folder = Path(tempfile.mkdtemp(prefix="statebus-server-"))
        try:
            if owner := unprivileged():
                os.chown(self.folder, owner["user"], owner["group"])
            self.command = [str(word) for word in self.prepare()]
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        log = self.folder / "log"
        with log.open("wb") as out:
            self.process = subprocess.Popen(
                self.command, stdout=out, stderr=out, cwd=self.folder, **unprivileged()
            )
        deadline = time.monotonic() + 60
        while self.ready not in (text := log.read_text(errors="replace")):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.command[0]} did not start:\n{text}")
            time.sleep(0.01)

    def stop(self, crash=False):
        if self.process is not None:
            self.process.send_signal(self.crash_signal if crash else self.stop_signal)
            self.process.wait(60)
            self.process = None

    def restart(self, crash=False):
        self.stop(crash)
        self.start()


class Postgres(Server):
    ready = "database system is ready to accept connections"
    stop_signal = signal.SIGINT
    crash_signal = signal.SIGQUIT

    def prepare(self):
        initdb = Path(program("initdb", "postgresql")).resolve()
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = "-D data -U statebus -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        subprocess.run(
            [initdb, *options.split()],
            cwd=self.folder,
            check=True,
            capture_output=True,
            **unprivileged(),
        )
        options = f"-D data -h {HOST} -p {self.port} -N 300 -B 32MB -c unix_socket_directories="
        return [initdb.with_name("postgres"), *options.split()]

    def address(self, port=None):
        """Return the URL of the database itself, for a driver."""
        return f"postgresql://statebus:{PASSWORD}@{HOST}:{port or self.port}/postgres"

    def url(self):
        return f"{self.address()}?schema=s{uuid.uuid4().hex}"


class PgBouncer(Server):
    ready = "process up"

    def __init__(self, postgres, mode="transaction"):
        self.postgres = postgres
        self.mode = mode

    def prepare(self):
        files = {
            "users": f'"statebus" "{PASSWORD}"\n',
            "pgbouncer.ini": (
                f"[databases]\npostgres = host={HOST} port={self.postgres.port}\n"
                f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\n"
                "server_login_retry = 0.1\n"
                "unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n"
                f"pool_mode = {self.mode}\nmax_client_conn = 500\n"
                f"default_pool_size = {3 if self.mode == 'transaction' else 50}\n"
            ),
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)
        return [program("pgbouncer", "pgbouncer"), "pgbouncer.ini"]

    def url(self):
        return f"{self.postgres.address(self.port)}?schema=s{uuid.uuid4().hex}"


class Redis(Server):
    ready = "Ready to accept connections"

    def __init__(self, *options):
        self.options = options

    def prepare(self):
        options = f"--bind {HOST} --port {self.port} --requirepass {PASSWORD} --appendonly yes"
        server = program(os.environ.get("STATEBUS_REDIS_SERVER", "redis-server"), "redis-server")
        return [server, *options.split(), "--appendfsync", "always", "--save", "", *self.options]

    def address(self):
        """Return the URL of the database itself, for a driver."""
        return f"redis://:{PASSWORD}@{HOST}:{self.port}/0"

    def url(self):
        return f"{self.address()}?prefix=s{uuid.uuid4().hex}"


class Proxy:
    """Forwards a port of its own to a server, and fails on demand."""

    def __init__(self, server):
        self.target = server.port
        self.lost_replies = 0
        self._to_lose = []
        self._sockets = set()
        self._silenced = set()
        self._silent = False
        self._threads = []
        self._lock = threading.Lock()

    def __enter__(self):
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._accepting.join(10)
        self._listener.close()
        self.cut()
        for thread in self._threads:
            thread.join(10)

    def route(self, url):
        """Return the same store's URL, through this proxy."""
        return url.replace(f"{HOST}:{self.target}/", f"{HOST}:{self.port}/")

    @property
    def connections(self):
        return len(self._sockets) // 2

    def cut(self):
        """Break every connection."""
        for one in self._sockets.copy():
            _hang_up(one)

    def lose_reply(self, marker):
        """Deliver the next request that holds ``marker``, and cut in place of its answer."""
        self._to_lose.append(marker)

    def black_hole(self, on=True):
        """Swallow all traffic. Connections that existed meanwhile stay dead afterwards."""
        self._silenced |= self._sockets
        self._silent = on

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                thread = threading.Thread(target=self._serve, args=(client,), daemon=True)
                self._threads.append(thread)
                thread.start()

    def _serve(self, client):
        with client, socket.socket() as server:
            if server.connect_ex((HOST, self.target)):
                return
            doomed = threading.Event()
            for one in (client, server):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.add(one)
            replies = threading.Thread(
                target=self._pump, args=(server, client, doomed, False), daemon=True
            )
            replies.start()
            self._pump(client, server, doomed, True)
            replies.join()
            self._sockets.difference_update((client, server))

    def _pump(self, source, sink, doomed, requests):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self._silent or source in self._silenced:
                    continue
                if requests and self._claims(data):
                    doomed.set()
                elif not requests and doomed.is_set():
                    self.lost_replies += 1
                    break
                sink.sendall(data)
        _hang_up(source)
        _hang_up(sink)

    def _claims(self, data):
        with self._lock:
            if self._to_lose and self._to_lose[0] in data:
                return self._to_lose.pop(0)
        return None


def _hang_up(one):
    with contextlib.suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer_server(postgres_server):
    with PgBouncer(postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server
