import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.format.frozen import load

HERE = Path(__file__).parent
COMMIT = "2f184f7"


class Release:
    """An earlier release's source, in ``path``, and ways to run Python code against it."""

    def __init__(self, path):
        self.path = path

    def start(self, code, *args, **options):
        """Return a process that runs the code, with text pipes. Use it in a ``with``."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, "-c", code, *map(str, args)],
            cwd=self.path,
            env={**os.environ, "PYTHONPATH": str(self.path)},
            text=True,
            **pipes | options,
        )

    def run(self, code, *args):
        """Run the code, which must succeed, and return what it printed."""
        with self.start(code, *args) as process:
            output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output


@pytest.fixture(scope="session")
def release_1(tmp_path_factory):
    """Release 1.0, taken from the repository's history."""
    command = ["git", "archive", COMMIT, "statebus"]
    try:
        archive = subprocess.run(command, cwd=HERE.parent.parent, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has commit {COMMIT}")
    release = Release(tmp_path_factory.mktemp("release-1"))
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release.path, filter="data")
    imported = release.run("import statebus; print(statebus.__file__)")
    assert Path(imported.strip()).is_relative_to(release.path)
    return release


@pytest.fixture
def format_1_file(tmp_path):
    """A copy of the SQLite store that release 1.0 wrote. See make_v1.py for what it holds."""
    load(path := tmp_path / "v1.db")
    return path


@pytest.fixture
def format_2(durable):
    """A copy of the frozen store of format 2, on each store. See make_v2.py for what it holds."""
    load(durable, 2)
    return durable
