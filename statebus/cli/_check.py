"""``statebus check``."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

import attrs
import click

from statebus import FileBlock, ImmutableState, Session, StateBus
from statebus.cli._attachments import files_in, lost_among
from statebus.cli._options import json_option, store_option
from statebus.cli._output import counted, say, say_json
from statebus.cli._progress import progress_bar
from statebus.cli._running import run
from statebus.cli._salvage import salvage
from statebus.cli._store import PAGE, chosen_sessions, existing_bus
from statebus.errors import CorruptLogError, InvalidValueError, NewerFormatError, SessionDeleted
from statebus.events import Event

#: A log's length may be what is damaged, so a search for its next record has to end.
_MAX_LOST_IN_A_ROW = 1000

#: For each damaged record's seq, or for 0 if it is not one record, what is wrong.
Faults = dict[int, str]


class Damage(NamedTuple):
    records: Faults
    #: What is wrong with each attachment, by its id.
    files: dict[str, str]


@click.command()
@click.argument("only", metavar="[SESSION]...", nargs=-1)
@store_option()
@click.option(
    "--salvage",
    "save",
    is_flag=True,
    help="Save what is readable of each damaged session as SESSION-salvaged.",
)
@json_option
def check(only: tuple[str, ...], store: str, save: bool, as_json: bool) -> None:
    """Verify every record and attachment of every log, and that each log folds.

    The status is 1 if anything is damaged. A damaged session is never changed.
    """
    if not run(_check_all, store, only, save, as_json):
        raise click.exceptions.Exit(1)


async def _check_all(store: str, only: tuple[str, ...], save: bool, as_json: bool) -> bool:
    damaged: dict[str, Damage] = {}
    async with existing_bus(store) as bus:
        lengths = await chosen_sessions(bus, only)
        with progress_bar("Checking") as advance:
            for done, (session_id, length) in enumerate(lengths.items(), 1):
                with suppress(SessionDeleted):
                    if any(damage := await _damage_of(bus.session(session_id), length)):
                        damaged[session_id] = damage
                advance(done, len(lengths))
        for session_id, length in lengths.items():
            damage = damaged.get(session_id, Damage({}, {}))
            saved = await _save(bus, session_id, length, damage) if save and any(damage) else None
            _print(session_id, length, damage, saved, as_json)
    if not as_json:
        records = counted(sum(lengths.values()), "record")
        verdict = f"{counted(len(damaged), 'session')} damaged" if damaged else "all sound"
        advice = " --salvage saves what is readable." if damaged and not save else ""
        say(f"Checked {records} in {counted(len(lengths), 'session')}: {verdict}.{advice}")
    return not damaged


def _print(session_id: str, length: int, damage: Damage, saved: str | None, as_json: bool) -> None:
    if as_json:
        problems = [{"seq": seq or None, "problem": text} for seq, text in damage.records.items()]
        problems += [
            {"seq": None, "attachment": id, "problem": text} for id, text in damage.files.items()
        ]
        found = {"id": session_id, "seq": length, "ok": not problems, "problems": problems}
        say_json(found | ({"salvaged": saved} if saved else {}))
        return
    for text in (*damage.records.values(), *damage.files.values()):
        say(text)
    if saved:
        say(f"session {session_id!r}: what is readable is now session {saved!r}")


async def _damage_of(session: Session, length: int) -> Damage:
    faults: Faults = {}
    files: dict[str, FileBlock] = {}
    state = ImmutableState(session.id)
    async for event in _readable(session, length, faults):
        files |= files_in([event])
        if event.seq != state.seq + 1:
            continue  # Past a fault, records can be read but not folded.
        try:
            state = state.apply(event)
        except InvalidValueError as error:
            faults[event.seq] = f"session {session.id!r}: record {event.seq} does not fold: {error}"
    if not faults:
        try:
            # An app opens a long log through its checkpoint, which must lead to the same state.
            if await session.snapshot(length) != state:
                faults[0] = f"session {session.id!r}: it opens to another state than its log gives"
        except CorruptLogError as error:
            faults[error.seq] = _said(error)
    lost = await lost_among(session, files.values())
    if lost and not faults:  # An erasure or a deletion may have taken them meanwhile.
        lost = {file.id: lost[file.id] for file in await session.attachments() if file.id in lost}
    return Damage(dict(sorted(faults.items())), lost)


async def _readable(session: Session, length: int, faults: Faults) -> AsyncIterator[Event]:
    """Yield each event that can be read, and note each record that cannot."""
    at = lost = 0
    while at < length and lost < _MAX_LOST_IN_A_ROW:
        if at + 1 in faults:
            at, lost = at + 1, lost + 1
            continue
        end = min([at + PAGE, length, *(seq - 1 for seq in faults if seq > at)])
        try:
            events = await session.history(at, end - at)
        except CorruptLogError as error:
            faults[error.seq if at < error.seq <= end else at + 1] = _said(error)
            continue
        except NewerFormatError as error:
            faults[0] = str(error)
            return
        if not events:
            raise SessionDeleted(f"session {session.id!r} has been deleted")
        for event in events:
            try:
                _check_values(event)
            except (AttributeError, TypeError, ValueError) as error:
                faults[event.seq] = (
                    f"session {session.id!r}: record {event.seq} is damaged ({error})"
                )
            else:
                yield event
        at, lost = events[-1].seq, 0


def _check_values(event: Event) -> None:
    """A read trusts the values behind a matching checksum, so have their classes check them."""
    values = [] if "." in event.type else attrs.asdict(event, recurse=False).values()
    for value in values:
        if hasattr(value, "from_dict"):
            value.from_dict(value.to_dict())


def _said(error: CorruptLogError) -> str:
    return str(error).partition("; `statebus check`")[0]


async def _save(bus: StateBus, session_id: str, length: int, damage: Damage) -> str | None:
    events = [event async for event in _readable(bus.session(session_id), length, {})]
    return await salvage(bus, session_id, events, damage.files)
