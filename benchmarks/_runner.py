"""Running each benchmark in a process of its own, and keeping the results."""

import contextlib
import importlib
import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks._measure import now
from benchmarks._targets import summarise

ROOT = Path(__file__).parent.parent
_TIMEOUTS = {"tiny": 120, "full": 400}
_ORDER = (
    "live tokens turns opening appends workers modes scaling dispatch delivery disk idle startup "
    "stall calls reply following subscribers runs postgres redis"
)
_NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


def names() -> list[str]:
    """Return every public module of this package, in the order of the report."""
    found = {module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks")])}
    order = _ORDER.split()
    return order + sorted(name for name in found - set(order) if not name.startswith("_"))


def run(name: str, tiny: bool, parent: str) -> dict[str, Any]:
    """Return a benchmark's figures and targets, or its ``error``."""
    start, size = now(), "tiny" if tiny else "full"
    with tempfile.TemporaryDirectory(prefix="statebus-bench-", dir=parent) as folder:
        os.chmod(folder, 0o711)  # Under root, the servers run as another user.
        answer, log = Path(folder, "answer.json"), Path(folder, "log")
        command = [sys.executable, "-m", __name__, name, size, str(answer)]
        env = os.environ | _NO_TELEMETRY | {"TMPDIR": folder}
        failure = _supervise(command, env, log, _TIMEOUTS[size])
        if failure:
            error = f"{failure}\n{log.read_text(errors='replace')[-4000:]}"
            result = {"figures": [], "targets": [], "error": error}
        else:
            result = json.loads(answer.read_text())
    return result | {"seconds": now() - start}


def _supervise(command: list[str], env: dict[str, str], log: Path, timeout: int) -> str | None:
    with log.open("wb") as out:
        child = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=out, stderr=out, start_new_session=True
        )
    try:
        code = child.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"It took more than {timeout} seconds."
    finally:
        # The group holds whatever servers and followers the benchmark left behind.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    return f"It ended with status {code}." if code else None


def _work(name: str, size: str, answer: str) -> None:
    # One peer opens a connection for each session in each thread.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_000), hard))
    module = importlib.import_module(f"benchmarks.{name}")
    result = summarise(module.run(size == "tiny"), getattr(module, "TARGETS", ()))
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _work(*sys.argv[1:])
