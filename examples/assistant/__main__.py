"""Bundles the page and serves the app. Arguments go to uvicorn, as in ``--port 8001``."""

import shutil
import subprocess
import sys
from pathlib import Path

import uvicorn

here, npm = Path(__file__).parent, shutil.which("npm")
if not (npm and shutil.which("node")):
    sys.exit("The page is bundled with Node.js. Install version 20 or later, with npm, and retry.")
steps = ["run --silent build"]
if not (here / "node_modules" / ".bin" / "esbuild").exists():
    print("Installing the page's packages. This happens once.", flush=True)
    steps.insert(0, "install --no-package-lock --no-audit --no-fund --loglevel=error")
for step in steps:
    if subprocess.run([npm, *step.split()], cwd=here).returncode:
        sys.exit(f"`npm {step}` failed in {here}.")
uvicorn.main(["examples.assistant.app:app", *sys.argv[1:]])
