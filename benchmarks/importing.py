"""Importing JSON Lines into SQLite: messages a second, and memory as the file grows."""

import argparse
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks._measure import US, Row, database, expect, now, row, texts
from benchmarks._report import figures
from benchmarks._targets import Target, summarise

CHAT, AGENT = "Import, chat messages", "Import, 40% tool calls and results"
SMALL, LARGE = "Import, peak memory", "Import, peak memory for ten times the file"
TARGETS = [
    Target(CHAT, (CHAT, US), must=10_000, at_least=True),
    Target(AGENT, (AGENT, US), must=10_000, at_least=True),
    Target("Import, memory for ten times the file", (LARGE, US), over=(SMALL, US), must=1.1),
]
_LENGTH = 30
# Not getrusage, whose peak on Linux starts from that of the parent process.
_COMMAND = """
import atexit, re, statebus.cli
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
statebus.cli.main()
"""


def run(tiny: bool) -> list[Row]:
    count, rounds = (1, 1) if tiny else (300, 3)
    chat = [_import(count * 10, tools=False) for _ in range(rounds)]
    agent = [_import(count * 10, tools=True) for _ in range(rounds)]
    return [
        row(CHAT, US, "messages/s", [rate for rate, _ in chat]),
        row(AGENT, US, "messages/s", [rate for rate, _ in agent]),
        row(SMALL, US, "MB", [_import(count, tools=True)[1]]),
        row(LARGE, US, "MB", [peak for _, peak in agent]),
    ]


def _import(conversations: int, *, tools: bool) -> tuple[float, float]:
    """Return the rate and the peak memory of the whole command, its start included."""
    with database() as store:
        file = _write(store.parent, conversations, tools)
        command = [sys.executable, "-c", _COMMAND, "import", file, "--store", store, "--json"]
        start = now()
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seconds = now() - start
    report, kibibytes = map(json.loads, output.splitlines())
    expect("the messages", (report["added"], report["problems"]), (conversations * _LENGTH, 0))
    return report["added"] / seconds, kibibytes * 1024 / 1e6


def _write(folder: Path, conversations: int, tools: bool) -> Path:
    path, lines = folder / "conversations.jsonl", itertools.cycle(texts(1000))
    with path.open("w") as file:
        for _ in range(conversations):
            messages = list(itertools.islice(_messages(lines, tools), _LENGTH))
            print(json.dumps({"messages": messages}), file=file)
    return path


def _messages(lines: Iterator[str], tools: bool) -> Iterator[dict]:
    for n in itertools.count():
        yield {"role": "user", "content": next(lines)}
        if tools and n % 3:
            function = {"name": "search", "arguments": json.dumps({"query": next(lines)[:60]})}
            call = {"id": f"call_{n}", "type": "function", "function": function}
            yield {"role": "assistant", "content": None, "tool_calls": [call]}
            yield {"role": "tool", "tool_call_id": call["id"], "content": next(lines)}
        yield {"role": "assistant", "content": next(lines)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.importing", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    print(figures(summarise(run(parser.parse_args().tiny))))
