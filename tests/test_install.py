"""The package installs into an empty environment, and works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(folder, *command):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder):
    run(ROOT, sys.executable, "-m", "build", "--wheel", "--outdir", folder)
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


def git_url(folder):
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        pytest.skip("needs git, and a git checkout of the project")
    return "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # An older pip needs a host.


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_runs_the_demo_and_replays_real_conversations(tmp_path, samples, source):
    requirement = f"statebus-engine[cli] @ {source(tmp_path)}"
    scripts = tmp_path / "env" / "bin"
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", "env")
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    run(tmp_path, *pip, "install", "--no-compile", "--disable-pip-version-check", requirement)

    where = run(tmp_path, scripts / "python", "-c", "import statebus; print(statebus.__file__)")
    package = Path(where.strip()).parent
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").exists()
    assert "tokens in all" in run(tmp_path, scripts / "statebus", "demo", "--once")
    recording = samples / "openai-chat" / "taubench-20.jsonl"
    output = run(tmp_path, scripts / "statebus", "replay", recording, "--store", "chat.db")
    assert output.endswith("20 sessions: 610 message_added, 123 tool_executed\n")
    checked = run(tmp_path, scripts / "statebus", "check", "--store", "chat.db")
    assert checked == "Checked 733 records in 20 sessions: all sound.\n"
