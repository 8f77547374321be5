"""The list of commands, and how a command's end becomes an exit status."""

import io
import os
import sys
from collections.abc import Sequence

import click

from statebus.cli._catalog import search, usage
from statebus.cli._check import check
from statebus.cli._copy import copy
from statebus.cli._demo import demo
from statebus.cli._erase import erase, rm
from statebus.cli._output import warn
from statebus.cli._pack import pack
from statebus.cli._replay import replay
from statebus.cli._serve import serve
from statebus.cli._sessions import fork, ls, show, tail
from statebus.cli._subscribers import subscribers
from statebus.cli._transfer import export, import_
from statebus.cli._upgrade import upgrade
from statebus.errors import StateBusError

_INTERRUPTED, _PIPE_CLOSED = 130, 141


@click.group(
    commands=[
        check,
        copy,
        demo,
        erase,
        export,
        fork,
        import_,
        ls,
        pack,
        replay,
        rm,
        search,
        serve,
        show,
        subscribers,
        tail,
        upgrade,
        usage,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="statebus-engine", message="statebus %(version)s")
def app() -> None:
    """Live, durable session state for LLM agent apps."""


def dispatch(args: Sequence[str] | None) -> int:
    """Run a command and return its exit status. A failure is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Not `app.main`, which prints usage errors on several lines and hides a closed pipe.
        given = list(sys.argv[1:] if args is None else args)
        with app.make_context("statebus", given or ["--help"]) as context:
            app.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except (KeyboardInterrupt, click.Abort):
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would print that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "statebus"
        warn(f"{' '.join(error.format_message().split())} See `{command} --help`.")
        return error.exit_code
    except (StateBusError, click.ClickException, OSError) as error:
        warn(_explain(error))
        return 1
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(str(error).splitlines())
