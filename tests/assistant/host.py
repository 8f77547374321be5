"""The example's app, with a script that is quick, and that a test can hold in mid-reply."""

import os
from pathlib import Path

import anyio

from examples.assistant import scripted
from examples.assistant.app import app

__all__ = ["app"]
HOLD, HOLDER = Path("hold"), Path("holder")


async def pause(turn, word):
    """While the file `hold` exists, wait after a word of the story and one of the research."""
    while word.strip() in ("ink.", "points.") and HOLD.exists():
        if not HOLDER.is_symlink():
            HOLDER.symlink_to(str(os.getpid()))
        await anyio.sleep(0.02)


scripted.pause = pause
