"""A whole turn, and a reply added in memory, beside release 1.0 from the repository's history."""

import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from benchmarks._measure import US, Row, interleave, rows
from benchmarks._runner import ROOT
from benchmarks._targets import Target

LIVE, INSTANT = (f"A turn with one tool call, {x}" for x in ("50 live sessions", "instant model"))
ADDING = "AppState.add_message of a real reply, 3 subscribers"
_RELEASE, _COMMIT = "release 1.0", "2f184f7"
TARGETS = [
    Target(f"{work}, against {_RELEASE}", (work, US), (work, _RELEASE), must, aim)
    for work, must, aim in [
        (f"{LIVE}: CPU", 0.5, 0.25),
        (f"{INSTANT}: CPU", 0.5, 0.25),
        (ADDING, 1, 0.5),
    ]
]


def run(tiny: bool) -> list[Row]:
    command = ["git", "archive", _COMMIT, "statebus"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=io.BytesIO(archive)) as files,
    ):
        files.extractall(folder, filter="data")
        return asyncio.run(_run({US: ROOT, _RELEASE: Path(folder)}, tiny))


async def _run(releases: dict[str, Path], tiny: bool) -> list[Row]:
    def sample(source: Path, *words: object) -> list[float]:
        command = [sys.executable, "-m", "benchmarks._turns", *map(str, words)]
        env = os.environ | {"PYTHONPATH": str(ROOT)}  # The working folder comes before it.
        done = subprocess.run(command, cwd=source, env=env, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)

    async def compare(rounds: int, *words: object) -> dict[str, list]:
        subjects = {name: partial(sample, source, *words) for name, source in releases.items()}
        return await interleave(subjects, 1 if tiny else rounds)

    def column(samples: dict[str, list], n: int) -> dict[str, list[float]]:
        return {name: [one[n] for one in values] for name, values in samples.items()}

    found = []
    for work, samples in {
        LIVE: await compare(3, "at_once" if tiny else "paced", 2 if tiny else 50, 1 if tiny else 2),
        INSTANT: await compare(5, "at_once", 1, 1 if tiny else 100),
    }.items():
        found += rows(f"{work}: CPU", "ms", column(samples, 0))
        found += rows(f"{work}: commits", "commits", column(samples, 1))
    return found + rows(ADDING, "µs", column(await compare(9, "adding", 9 if tiny else 3000), 0))
