"""What every benchmark shares: the text, the clock, and taking samples in turns."""

import asyncio
import gc
import inspect
import itertools
import random
import string
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from statebus import AppState, Message

Row = dict[str, Any]
US = "statebus"
MESSAGE_BYTES = 500
_DISTINCT_BYTES = 5_000_000

now = time.perf_counter


def texts(count: int, size: int = MESSAGE_BYTES) -> list[str]:
    """Return the same made-up prose on every run. Its words repeat as a language's do."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    length = min(count * size, _DISTINCT_BYTES)
    prose = " ".join(rng.choices(words, cum_weights=weights, k=(length + size) // 3 + 1))
    return [prose[(start := n * size % length) : start + size] for n in range(count)]


def conversation(lines: Iterable[str]) -> list[Message]:
    roles = itertools.cycle([Message.user, Message.assistant])
    return [role(line) for role, line in zip(roles, lines, strict=False)]


def fill(state: AppState, messages: list[Message]) -> None:
    """Add the messages, and a variable for every ten of them."""
    for message in messages:
        state.add_message(message)
    for n in range(len(messages) // 10):
        state.set_variable(f"key-{n}", n)


def row(work: str, subject: str, unit: str, samples: Iterable[float], **more: object) -> Row:
    return {"work": work, "subject": subject, "unit": unit, "samples": list(samples), **more}


def rows(work: str, unit: str, samples: Mapping[str, Iterable[float]], **more: object) -> list[Row]:
    return [row(work, subject, unit, values, **more) for subject, values in samples.items()]


async def interleave(subjects: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list]:
    """Sample each subject once a round, starting with the next one each time.

    The collector stays on, but what exists already is frozen, so that nobody pays for scanning
    another subject's modules or data.
    """
    samples: dict[str, list] = {name: [] for name in subjects}
    names = list(subjects)
    gc.collect()
    gc.freeze()
    try:
        for _ in range(rounds):
            for name in names:
                gc.collect()
                sample = subjects[name]()
                samples[name].append(await sample if inspect.isawaitable(sample) else sample)
            names.append(names.pop(0))
    finally:
        gc.unfreeze()
    return samples


def micros(call: Callable[[Any], object], items: Sequence[Any]) -> float:
    """Return the mean microseconds of ``call(item)``."""
    start = now()
    for item in items:
        call(item)
    return (now() - start) / len(items) * 1e6


async def async_micros(call: Callable[[Any], Awaitable[object]], items: Sequence[Any]) -> float:
    start = now()
    for item in items:
        await call(item)
    return (now() - start) / len(items) * 1e6


async def sleep_until(moment: float) -> None:
    """Keep to a schedule: a caller that is late catches up instead of drifting."""
    await asyncio.sleep(max(0, moment - now()))


def percentile(values: Iterable[float], percent: int) -> float:
    ordered = sorted(values)
    return ordered[max(0, -(-len(ordered) * percent // 100) - 1)]


def expect(what: str, found: object, wanted: object) -> None:
    """Refuse to report a figure for work that was not done."""
    if found != wanted:
        raise RuntimeError(f"{what}: expected {wanted!r:.200}, found {found!r:.200}")


@contextmanager
def database() -> Iterator[Path]:
    """Yield the path for a new database, alone in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "bench.db"


def bytes_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.iterdir())


@contextmanager
def allocations() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the bytes which were allocated in the block and still live."""

    def live() -> int:
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    gc.collect()
    gc.freeze()
    tracemalloc.start()
    try:
        yield live
    finally:
        tracemalloc.stop()
        gc.unfreeze()
