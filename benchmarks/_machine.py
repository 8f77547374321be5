"""The machine that figures were taken on, and a folder on it where fsync is real."""

import os
import platform
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks._measure import now

_IN_MEMORY = ("tmpfs", "ramfs")
_PACKAGES = (
    "anyio attrs blinker orjson psycopg redis asyncpg bubus eventsourcing langgraph "
    "langgraph-checkpoint-sqlite openai-agents psygnal pyee SQLAlchemy"
)


def filesystem(folder: str) -> str:
    """Return the type of the filesystem that holds the folder, where the system tells."""
    mounts = [line.split()[1:3] for line in reversed(_read("/proc/mounts").splitlines())]
    above = [mount for mount in mounts if Path(folder).resolve().is_relative_to(mount[0])]
    return max(above, key=lambda mount: len(mount[0]))[1] if above else "unknown filesystem"


def folder_on_disk() -> str | None:
    for folder in tempfile.gettempdir(), "/var/tmp":
        if os.access(folder, os.W_OK) and filesystem(folder) not in _IN_MEMORY:
            return folder
    return None


def describe(folder: str) -> dict[str, str]:
    model = re.search(r"model name\s*: (.+)", _read("/proc/cpuinfo"))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return {
        "Processor": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores",
        "Memory": f"{memory:.0f} GiB",
        "Disk": f"{filesystem(folder)}; a 4 KiB append and fsync take {_fsync(folder):.2f} ms",
        "System": f"{platform.system()} {platform.machine()}",
        "Python": f"{platform.python_implementation()} {sys.version.split()[0]}",
        "Databases": ", ".join([f"SQLite {sqlite3.sqlite_version}", *_servers()]),
        "Packages": ", ".join(filter(None, map(_version, _PACKAGES.split()))),
    }


def _read(path: str) -> str:
    return Path(path).read_text() if os.path.exists(path) else ""


def _fsync(folder: str) -> float:
    times = []
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for _ in range(50):
            start = now()
            file.write(os.urandom(4096))
            os.fsync(file.fileno())
            times.append(now() - start)
    return statistics.median(times) * 1e3


def _version(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return None


def _servers() -> list[str]:
    try:
        import pytest

        from tests.servers import program
    except ImportError:
        return []
    found = []
    for title, name in ("PostgreSQL", "initdb"), ("Redis", "redis-server"):
        try:
            said = subprocess.check_output([program(name, title), "--version"], text=True)
        except pytest.skip.Exception:
            continue
        found.append(" ".join([title, *re.findall(r"\d+\.[\d.]+", said)[:1]]))
    return found
