"""``statebus import`` and ``statebus export``."""

import gc
import importlib
from typing import TYPE_CHECKING

import click

from statebus import FileBlock, Message, Session, StateBus
from statebus.cli._attachments import LOST, files_in, loss, lost_among, print_attachment
from statebus.cli._options import FILE, encoding_option, json_option, store_option
from statebus.cli._output import counted, say, say_json, warn
from statebus.cli._progress import progress_bar
from statebus.cli._running import run
from statebus.cli._store import (
    IDLE_SESSIONS,
    existing_bus,
    existing_session,
    pages,
    with_descendants,
)
from statebus.errors import ConflictError, CorruptLogError, FormatError, InvalidValueError

if TYPE_CHECKING:
    from statebus.formats.files import ImportReport

#: Modules of `statebus.formats`. A command loads what it needs, so that the others start sooner.
_PROVIDERS = ("anthropic", "openai_chat", "openai_responses", "gemini")


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)
@store_option()
@click.option("--session", metavar="ID", help="The id for a file of one conversation.")
@click.option("--strict", is_flag=True, help="Refuse a file that needs any skip or repair.")
@encoding_option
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
    from statebus.formats.files import import_file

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


def _print_report(path: str, report: "ImportReport", as_json: bool) -> None:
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
    type=_FormatName([*_PROVIDERS, "jsonl"]),
    default="jsonl",
    show_default=True,
    help="A provider's request, or jsonl for the whole log and its children's, with attachments.",
)
def export(session_id: str, store: str, name: str) -> None:
    """Print a session in a format that can be imported."""
    if not run(_export, store, session_id, name):
        raise click.exceptions.Exit(1)


async def _export(store: str, session_id: str, name: str) -> bool:
    async with existing_bus(store) as bus:
        session = await existing_session(bus, session_id)
        if name in _PROVIDERS:
            provider = importlib.import_module(f"statebus.formats.{name}")
            say_json(provider.to_request(await _for_a_provider(session)))
            return True
        ids = await with_descendants(bus, [session_id])
        return all([await _print_log(bus.session(id)) for id in ids])


async def _for_a_provider(session: Session) -> list[Message]:
    messages = (await session.snapshot()).messages
    files = {block.id: block for message in messages for block in message.attachments}
    for problem in (await lost_among(session, files.values())).values():
        raise click.ClickException(f"{problem}; `statebus check --salvage` saves the rest")
    return await session.load_attachments(messages)


async def _print_log(session: Session) -> bool:
    """Print the events and then the attachments, and say whether all could be read."""
    files: dict[str, FileBlock] = {}
    async for page in pages(session):
        files |= files_in(page)
        for event in page:
            say_json(event.to_dict())
    is_whole = True
    for block in files.values():
        try:
            await print_attachment(session, block.id)
        except LOST as error:
            is_whole = False
            warn(f"{loss(session, block, error)}, so the export lacks it")
    return is_whole
