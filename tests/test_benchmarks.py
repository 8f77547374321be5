"""The benchmarks run at a tiny size and give every figure. No timing is asserted."""

import asyncio
import json
import math
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from importlib.util import find_spec

import pytest

from benchmarks import _report, _runner
from benchmarks._logs import Log, check_durability
from benchmarks._measure import interleave, row, texts
from benchmarks._targets import Target, summarise
from tests.servers import program

EXTRA = "agents asyncpg bubus eventsourcing langgraph matplotlib psygnal pyee sqlalchemy"
FIGURES = {
    "modes": 48,
    "scaling": 8,
    "dispatch": 8,
    "delivery": 8,
    "live": 12,
    "tokens": 3,
    "turns": 10,
    "workers": 6,
    "appends": 14,
    "opening": 8,
    "disk": 14,
    "idle": 2,
    "startup": 3,
    "stall": 10,
    "reply": 3,
    "following": 5,
    "subscribers": 24,
    "runs": 15,
    "postgres": 12,
    "redis": 12,
    "catalog": 24,
    "graphs": 12,
}


def python(*words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=_runner.ROOT, capture_output=True, text=True, check=False)


def load(folder):
    return json.loads((folder / "results.json").read_text())


def save(folder, results):
    (folder / "results.json").write_text(json.dumps(results))


@pytest.mark.timeout(600)
def test_a_tiny_run_gives_every_figure_and_a_page_can_be_made_of_them(tmp_path):
    if absent := [name for name in EXTRA.split() if find_spec(name) is None]:
        pytest.skip(f"needs the bench extra: {', '.join(absent)} not installed")
    program("initdb", "postgresql")
    program("redis-server", "redis-server")

    done = python("-m", "benchmarks", "--tiny", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = load(tmp_path)
    assert list(results["benchmarks"]) == _runner.names()
    counts = {name: len(result["figures"]) for name, result in results["benchmarks"].items()}
    assert all(counts.values())
    assert {name: counts[name] for name in FIGURES} == FIGURES
    for result in results["benchmarks"].values():
        assert all(math.isfinite(figure["median"]) for figure in result["figures"])
        assert all(target["label"] in done.stdout for target in result["targets"])

    page = tmp_path / "performance.md"
    shutil.copy(_runner.ROOT / "docs" / "reference" / "performance.md", page)
    publish = ("-m", "benchmarks", "--out", tmp_path, "--publish", page)
    assert "full-size results are missing" in python(*publish).stderr
    for result in results["benchmarks"].values():
        result["tiny"] = False
    save(tmp_path, results)
    assert python(*publish).returncode == 0
    text = page.read_text(encoding="utf-8")
    assert _report.fill(text, results) == text
    for result in results["benchmarks"].values():
        assert _report.figures(result) in text
    plots = re.findall(r"\((plots/.+)\)", text)
    assert len(plots) == 2
    assert all((tmp_path / plot).read_bytes().startswith(b"\x89PNG") for plot in plots)


def test_one_benchmark_can_be_run_again_and_another_may_fail(tmp_path):
    # With no peer to import, dispatch fails. The command runs in a copy, which has that obstacle.
    shutil.copytree(_runner.ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "statebus").symlink_to(_runner.ROOT / "statebus")
    (tmp_path / "psygnal.py").write_text("raise ImportError('psygnal is broken')")
    earlier = summarise([row("work", "subject", "ms", [7])]) | {"tiny": True}
    save(tmp_path, {"benchmarks": {"disk": earlier, "idle": earlier}})
    command = [sys.executable, "-m", "benchmarks", "dispatch", "idle", "--tiny", "--out", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    results = load(tmp_path)["benchmarks"]
    assert done.returncode == 1
    assert "psygnal is broken" in results["dispatch"]["error"]
    assert len(results["idle"]["figures"]) == FIGURES["idle"]
    assert results["disk"] == earlier


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("{", "Cannot use"), ('{"benchmarks": {"idle": {"tiny": false}}}', "would replace full-size")],
)
def test_results_that_are_unreadable_or_full_size_are_left_alone(tmp_path, text, complaint):
    (tmp_path / "results.json").write_text(text)
    assert complaint in python("-m", "benchmarks", "idle", "--tiny", "--out", tmp_path).stderr
    assert (tmp_path / "results.json").read_text() == text


def test_an_unknown_name_is_refused_with_the_choices():
    done = python("-m", "benchmarks", "apends")
    assert done.returncode == 2
    assert "no benchmark 'apends'; choose from live" in done.stderr


def test_the_modes_run_without_the_extra():
    done = python(
        "-c",
        f"import runpy, sys; sys.modules.update(dict.fromkeys({EXTRA.split()}));"
        "runpy.run_module('benchmarks.modes', run_name='__main__')",
        "--tiny",
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| copy everything") == 8


def test_a_ratio_of_medians_is_judged_in_its_direction():
    found = [row("w", "us", "ms", [1, 6, 90]), row("w", "peer", "ms", [3, 2, 1])]
    ratio = ("w", "us"), ("w", "peer")
    targets = [Target("time", *ratio, 2, 1), Target("rate", *ratio, 2, 4, at_least=True)]
    table = _report.targets({"one": summarise(found, targets)})
    assert [re.split(r" *\| *", line)[1:-1] for line in table.splitlines()[2:]] == [
        ["time", "3×", "≤ 2×: **MISSED**", "≤ 1×: missed"],
        ["rate", "3×", "≥ 2×: met", "≥ 4×: missed"],
    ]


def test_subjects_take_turns_in_rotating_order():
    order = []
    asyncio.run(interleave({name: lambda name=name: order.append(name) for name in "abc"}, 3))
    assert "".join(order) == "abcbcacab"


def test_messages_are_distinct_and_500_bytes_long():
    lines = texts(300)
    assert len(set(lines)) == 300
    assert {len(line.encode()) for line in lines} == {500}


def test_a_subject_that_skips_fsync_is_refused():
    @asynccontextmanager
    async def careless(path):
        async def append(session, text):
            db.execute("INSERT INTO log VALUES (?)", (text,))

        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=1; CREATE TABLE log (t)")
            yield Log(append, None)

    with pytest.raises(RuntimeError, match=r"of careless: expected .* found \{\('wal', 1\)\}"):
        asyncio.run(check_durability("careless", careless))
