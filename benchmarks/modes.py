"""Mutable state, against structurally shared immutable state, against copying everything.

``python -m benchmarks.modes`` runs alone, and needs nothing but statebus.
"""

import argparse
import asyncio
import itertools
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import _traffic
from benchmarks._measure import (
    Row,
    allocations,
    interleave,
    micros,
    now,
    row,
    rows,
)
from benchmarks._modes import MODES, Copied, Mode
from benchmarks._report import figures
from benchmarks._targets import summarise
from statebus import Message

#: Every version of a copied history takes 400 MB at this size, and would take 40 GB at the next.
_MOST_COPIES = 10_000
_BATCH = 100
_values = itertools.count(1)


def run(tiny: bool) -> list[Row]:
    sizes = [20, 50] if tiny else [100, 1000, 10_000, 100_000]
    messages = _fresh(_traffic.joined(sizes[-1]))
    found = []
    for size in sizes:
        found += asyncio.run(_times(messages[:size], 1 if tiny else 7, 0.01 if tiny else 0.1))
    return found + _memory(messages, sizes)


def _fresh(conversation: _traffic.Conversation) -> list[Message]:
    return [_traffic.as_message(message) for message in conversation]


async def _times(history: list[Message], rounds: int, seconds: float) -> list[Row]:
    size, lines = len(history), _traffic.joined(_BATCH)
    filled = {name: mode(history) for name, mode in MODES.items()}

    def growing(measure: Callable[[Mode, list[Message]], float], name: str) -> float:
        """Take a batch of appends, on new states if they would change the size by much."""
        if size >= 100 * _BATCH:
            return measure(filled[name], _fresh(lines))
        step = size // 10
        return statistics.mean(
            measure(MODES[name](history), _fresh(lines[:step])) for _ in range(_BATCH // step)
        )

    async def compare(sample: Callable[[str], object]) -> dict[str, list]:
        return await interleave({name: partial(sample, name) for name in MODES}, rounds)

    works = {
        "Variable write": lambda name: _set_variable(filled[name]),
        "Snapshot": lambda name: micros(lambda _: filled[name].state.snapshot(), range(1000)),
        "Append": partial(growing, lambda mode, batch: micros(mode.append, batch)),
        "From an append until a subscriber knows": partial(growing, _until_known),
    }
    found = []
    for work, sample in works.items():
        found += rows(work, "µs", await compare(sample), size=size)
    contended = await compare(lambda name: _threads(filled[name], seconds))
    for n, (work, unit) in enumerate(
        [
            ("Two threads read while one writes", "reads/s"),
            ("One thread writes while two read", "writes/s"),
        ]
    ):
        rates = {name: [pair[n] for pair in pairs] for name, pairs in contended.items()}
        found += rows(work, unit, rates, size=size)
    return found


def _set_variable(mode: Mode) -> float:
    return micros(mode.set_variable, [-next(_values) for _ in range(_BATCH)])


def _until_known(mode: Mode, batch: list[Message]) -> float:
    heard, waited = {}, 0.0
    with mode.telling(lambda message: heard.setdefault(message.id, now())) as append:
        for message in batch:
            start = now()
            append(message)
            waited += heard[message.id] - start
    return waited / len(batch) * 1e6


def _threads(mode: Mode, seconds: float) -> tuple[float, float]:
    """Return reads and writes a second. Readers use the snapshot that the writer last published."""
    published, stop, ready = mode.state.snapshot(), threading.Event(), threading.Barrier(4)

    def write() -> None:
        nonlocal published
        mode.set_variable(-next(_values))
        published = mode.state.snapshot()

    def read() -> object:
        state = published
        return [message.text for message in state.messages[-10:]], state.variables["key-0"]

    def rate(step: Callable[[], object]) -> float:
        ready.wait()
        done = 0
        while not (done and stop.is_set()):
            step()
            done += 1
        return done / (now() - start)

    with ThreadPoolExecutor(3) as pool:
        rates = pool.map(rate, [write, read, read])
        try:
            start = now()
            ready.wait()
            time.sleep(seconds)
        finally:
            stop.set()
        writes, *reads = rates
    return sum(reads), writes


def _memory(messages: list[Message], sizes: list[int]) -> list[Row]:
    found = []
    for work, keep in ("Memory, newest version only", False), ("Memory, every version kept", True):
        for name, mode in MODES.items():
            for size, used in _grow(mode, messages, sizes, keep).items():
                found.append(row(work, name, "KB", [used / 1000], size=size))
    return found


def _grow(
    kind: type[Mode], messages: list[Message], sizes: list[int], keep: bool
) -> dict[int, int]:
    """Return the bytes in use at each size, beyond the messages, which all modes share."""
    used, versions = {}, []
    with allocations() as live:
        mode = kind([])
        for start, size in itertools.pairwise([0, *sizes]):
            if kind is Copied and size > _MOST_COPIES:
                if keep:
                    break
                mode.extend(messages[start:size])  # The same last version, without the wait.
            else:
                for message in messages[start:size]:
                    mode.append(message)
                    if keep:
                        versions.append(mode.state.snapshot())
            used[size] = live()
    return used


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    print(figures(summarise(run(parser.parse_args().tiny))))
