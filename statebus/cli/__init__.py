"""The ``statebus`` command. It needs the ``cli`` extra."""

import sys
from collections.abc import Sequence
from typing import NoReturn

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, by default on ``sys.argv``, and exit with its status."""
    try:
        from statebus.cli._app import dispatch

        status = dispatch(args)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("click", "rich"):
            raise
        sys.exit(
            "statebus: the command needs the cli extra; install statebus again from its path or "
            "git URL with [cli], or run: pip install click rich"
        )
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
