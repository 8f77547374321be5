"""``import statebus`` in a new process with warm bytecode, beside its four dependencies.

``import anyio`` alone loads almost nothing, as its parts come on first use. So there are two
baselines: the four bare names, and those of their modules which ``import statebus`` loads.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks._measure import US, Row, interleave, rows
from benchmarks._targets import Target

WORK = "Importing"
_USED, _BARE = "the dependencies' modules in use", "the four bare names"
TARGETS = [
    Target(f"`import statebus`, against {name}", (WORK, US), (WORK, name), must=1.5, aim=1.2)
    for name in (_USED, _BARE)
]
_DEPENDENCIES = ["attrs", "anyio", "blinker", "orjson"]
_TIMED = "import time; t = time.perf_counter(); import {}; print((time.perf_counter() - t) * 1e3)"


def run(tiny: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def python(code: str) -> str:
            return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)

        def sample(modules: list[str]) -> float:
            return float(python(_TIMED.format(", ".join(modules))))

        # This first run also writes the bytecode.
        loaded = python("import sys, statebus; print(*sys.modules)").split()
        used = [name for name in loaded if name.split(".")[0] in _DEPENDENCIES]
        imports = {US: ["statebus"], _USED: used, _BARE: _DEPENDENCIES}
        subjects = {name: partial(sample, modules) for name, modules in imports.items()}
        for warm_up in subjects.values():
            warm_up()
        found = rows(WORK, "ms", asyncio.run(interleave(subjects, 1 if tiny else 15)))
    return [row | {"imports": imports[row["subject"]]} for row in found]
