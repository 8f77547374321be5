"""``statebus copy``."""

from collections.abc import Callable, Iterator

import anyio
import attrs
import click

from statebus import Session, StateBus
from statebus.cli._attachments import LOST, files_in, loss
from statebus.cli._output import counted, say, warn
from statebus.cli._progress import progress_bar
from statebus.cli._running import run
from statebus.cli._store import (
    IDLE_SESSIONS,
    chosen_sessions,
    existing_bus,
    pages,
    with_descendants,
)
from statebus.errors import (
    ConflictError,
    CorruptLogError,
    InvalidValueError,
    NewerFormatError,
    SessionDeleted,
)
from statebus.events import Event

_AT_ONCE = 16


@click.command()
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@click.option(
    "--session",
    "only",
    multiple=True,
    metavar="ID",
    help="Copy only these sessions, with their children.",
)
def copy(source: str, target: str, only: tuple[str, ...]) -> None:
    """Copy sessions from one store to another.

    Ids, cursors, attachments, metadata and creation times are kept. Running it again copies only
    what TO lacks, and erases there what FROM has erased.
    """
    if not run(_copy_all, source, target, only):
        raise click.exceptions.Exit(1)


async def _copy_all(source: str, target: str, only: tuple[str, ...]) -> bool:
    async with existing_bus(source) as origin:
        only = tuple(await with_descendants(origin, only))
        # The oldest go first, so that the copy is listed in much the same order.
        lengths = dict(reversed((await chosen_sessions(origin, only)).items()))
        async with StateBus(target, max_idle_sessions=IDLE_SESSIONS) as destination:
            with progress_bar("Copying") as advance:
                job = _Copy(origin, destination, advance, sum(lengths.values()))
                waiting = iter(lengths)
                async with anyio.create_task_group() as tasks:
                    for _ in range(_AT_ONCE):
                        tasks.start_soon(job.work, waiting)
    done = counted(len(lengths) - job.failed, "session")
    failed = f" {counted(job.failed, 'session')} could not be copied." if job.failed else ""
    files = f" and {counted(job.files, 'attachment')}" if job.files else ""
    say(f"Copied {counted(job.copied, 'new event')}{files}; {done} up to date.{failed}")
    return not (job.failed or job.lost)


@attrs.define
class _Copy:
    origin: StateBus
    destination: StateBus
    advance: Callable[[int, int], None]
    total: int
    passed: int = 0
    copied: int = 0
    failed: int = 0
    files: int = 0
    lost: int = 0

    async def work(self, waiting: Iterator[str]) -> None:
        for session_id in waiting:
            try:
                await self._copy(session_id)
            except SessionDeleted:
                continue
            except (ConflictError, CorruptLogError, InvalidValueError, NewerFormatError) as error:
                self.failed += 1
                is_clash = isinstance(error, ConflictError)
                why = (
                    "the target has another log of that id; remove it first" if is_clash else error
                )
                warn(f"{session_id!r} is not copied: {why}")

    async def _copy(self, session_id: str) -> None:
        source, target = self.origin.session(session_id), self.destination.session(session_id)
        here, there = await source.info(), await target.info()
        # The last event that both should have is sent again, to detect logs that have diverged.
        start = min(here.seq, there.seq) - 1 if here and there else 0
        self.passed += start
        if here and there:
            await self._restore(target, await source.history(start, 1), partial=True)
            start += 1
        held: list[Event] = []  # Only the next page tells whether this one was the last.
        async for page in pages(source, start):
            if held:
                await self._restore(target, held, partial=True)
            await self._copy_files(source, target, page)
            held = page
        await self._restore(target, held, partial=False)

    async def _copy_files(self, source: Session, target: Session, page: list[Event]) -> None:
        files = files_in(page)
        # The target may have one from an earlier run, or for a fork that shares it.
        present = await self.destination.store.link_files(target.id, files) if files else ()
        for block in (block for block in files.values() if block.id not in present):
            try:
                stored = await source.find_attachment(block.id)
                pieces = source.stream_attachment(block)
                await target.attach(
                    pieces, media_type=stored.media_type, name=stored.name, id=block.id
                )
                self.files += 1
            except LOST as error:
                self.lost += 1
                warn(f"{loss(source, block, error)}, so the copy lacks it")

    async def _restore(self, target: Session, page: list[Event], partial: bool) -> None:
        new = await target.restore(page, partial=partial)
        self.copied += new
        self.passed += len(page)
        self.advance(self.passed, self.total)
