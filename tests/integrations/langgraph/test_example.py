import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytest.importorskip("langchain")


def test_the_example_pays_after_an_approval(tmp_path):
    command = [sys.executable, ROOT / "examples" / "langgraph_agent.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    lines = ["Approving pay {'amount': 5}", "It is paid.", "The session has 4 messages."]
    assert done.stdout.splitlines() == lines
