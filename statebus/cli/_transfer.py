"""``statebus import`` and ``statebus export``."""

import gc

import click

from statebus import StateBus
from statebus.cli._common import (
    FILE,
    IDLE_SESSIONS,
    counted,
    existing_bus,
    existing_session,
    json_option,
    pages,
    run,
    say,
    say_json,
    store_option,
    warn,
)
from statebus.cli._progress import progress_bar
from statebus.errors import ConflictError, CorruptLogError, FormatError, InvalidValueError
from statebus.formats import anthropic, openai_chat, openai_responses
from statebus.formats.files import ImportReport, import_file

_WRITERS = {
    "anthropic": anthropic.to_request,
    "openai_chat": openai_chat.to_request,
    "openai_responses": openai_responses.to_request,
}


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)
@store_option()
@click.option("--session", metavar="ID", help="The id for a file of one conversation.")
@click.option("--strict", is_flag=True, help="Refuse a file that needs any skip or repair.")
@click.option("--encoding", metavar="NAME", help="For text that is not UTF-8, -16 or -32.")
@json_option
def import_(
    files: tuple[str, ...],
    store: str,
    session: str | None,
    strict: bool,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Store the conversations in files as sessions.

    The format is detected. Importing a file again adds only what is new in it.
    """
    if session is not None and len(files) > 1:
        raise click.UsageError("--session takes one file.", click.get_current_context())

    async def import_one(bus: StateBus, path: str) -> bool:
        try:
            with progress_bar(path) as advance:
                report = await import_file(
                    bus,
                    path,
                    session_id=session,
                    encoding=encoding,
                    strict=strict,
                    on_problem=warn,
                    on_progress=advance,
                )
        except (ConflictError, CorruptLogError, FormatError, InvalidValueError) as error:
            warn(error)
            return False
        _print_report(path, report, as_json)
        return True

    async def import_all() -> bool:
        async with StateBus(store, max_idle_sessions=IDLE_SESSIONS) as bus:
            return all([await import_one(bus, path) for path in files])

    # Importing makes millions of objects and next to no cycles, so the collector can run seldom.
    gc.set_threshold(50_000)
    if not run(import_all):
        raise click.exceptions.Exit(1)


def _print_report(path: str, report: ImportReport, as_json: bool) -> None:
    sessions, problems = report.sessions, report.problems
    if as_json:
        say_json({"file": path, "sessions": sessions, "added": report.added, "problems": problems})
        return
    where = f"session {sessions[0]}" if len(sessions) == 1 else counted(len(sessions), "session")
    noted = f" ({counted(problems, 'problem')} reported)" if problems else ""
    say(f"{path}: {counted(report.added, 'new message')} in {where}{noted}")


class _FormatName(click.Choice):  # type: ignore[type-arg]
    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> object:
        return super().convert(value.lower().replace("-", "_"), param, ctx)


@click.command()
@click.argument("session_id", metavar="SESSION")
@store_option()
@click.option(
    "--format",
    "name",
    type=_FormatName([*_WRITERS, "jsonl"]),
    default="jsonl",
    show_default=True,
    help="A provider's request, or jsonl for the whole log, one event a line.",
)
def export(session_id: str, store: str, name: str) -> None:
    """Print a session in a format that can be imported."""
    run(_export, store, session_id, name)


async def _export(store: str, session_id: str, name: str) -> None:
    async with existing_bus(store) as bus:
        session = await existing_session(bus, session_id)
        if name in _WRITERS:
            say_json(_WRITERS[name]((await session.snapshot()).messages))
            return
        async for page in pages(session):
            for event in page:
                say_json(event.to_dict())
