"""``statebus ls``, ``show``, ``tail`` and ``fork``."""

import sys

import click

from statebus import Message, SessionInfo, Snapshot
from statebus.cli._options import json_option, metadata_filter, store_option
from statebus.cli._output import counted, safe, say, say_json, warn
from statebus.cli._running import run
from statebus.cli._store import PAGE, existing_bus, existing_session
from statebus.cli._text import local_time, paragraphs, speaker, summary
from statebus.errors import NotFoundError
from statebus.values import dump_json, to_json_data

_COUNT = click.IntRange(0, 2**60)
_STATUS = click.Choice(["idle", "running", "waiting", "error"])
session_argument = click.argument("session_id", metavar="SESSION")


@click.command()
@store_option()
@click.option("--limit", type=click.IntRange(1, 2**60), metavar="N", help="List only N sessions.")
@click.option("--where", multiple=True, metavar="KEY=TEXT", help="Metadata that they must have.")
@click.option("--status", type=_STATUS, help="The status that they must have.")
@json_option
def ls(
    store: str, limit: int | None, where: tuple[str, ...], status: str | None, as_json: bool
) -> None:
    """List sessions, the most recently written first."""
    run(_list, store, limit, metadata_filter(where), status, as_json)


async def _list(
    store: str, limit: int | None, where: dict[str, str], status: str | None, as_json: bool
) -> None:
    listed = 0
    async with existing_bus(store) as bus:
        async for info in bus.sessions(min(limit or PAGE, PAGE), where=where, status=status):
            if not listed and not as_json:
                say(f"{'UPDATED':<19}  {'EVENTS':>7}  {'SESSION':<24}  STATUS")
            (_print_info_json if as_json else _print_info)(info)
            listed += 1
            if listed == limit:
                break


def _print_info(info: SessionInfo) -> None:
    metadata = f"  {dump_json(to_json_data(info.metadata)):.80}" if info.metadata else ""
    place = f"{local_time(info.updated_at)}  {info.seq:>7}  {info.id:<24}"
    status = "abandoned" if info.abandoned else info.status or "unknown"
    say(f"{place}  {status:<7}{metadata}".rstrip())


def _print_info_json(info: SessionInfo) -> None:
    times = {"created_at": info.created_at.isoformat(), "updated_at": info.updated_at.isoformat()}
    place = {"id": info.id, "seq": info.seq, "cursor": info.cursor, "status": info.status}
    say_json(place | times | {"abandoned": info.abandoned, "metadata": to_json_data(info.metadata)})


@click.command()
@session_argument
@store_option()
@click.option("--seq", type=_COUNT, metavar="N", help="Show it as it was after event N.")
@json_option
def show(session_id: str, store: str, seq: int | None, as_json: bool) -> None:
    """Print a session's transcript, and then the messages in its inbox."""
    run(_show, store, session_id, seq, as_json)


async def _show(store: str, session_id: str, seq: int | None, as_json: bool) -> None:
    async with existing_bus(store) as bus:
        state = await (await existing_session(bus, session_id)).snapshot(seq)
    for message in state.messages:
        if as_json:
            say_json(message.to_dict())
        else:
            _print_message(message, "interrupted" if message.interrupted else "")
    if state.draft is not None and not as_json:
        _print_message(state.draft, "unfinished")
    for message in state.inbox:
        if as_json:
            say_json(message.to_dict() | {"queued": True})
        else:
            _print_message(message, "queued")


def _print_message(message: Message, mark: str) -> None:
    facts = (speaker(message), local_time(message.timestamp), message.source.model, mark)
    heading = safe("  ".join(filter(None, facts)))
    print(click.style(heading, bold=True) if sys.stdout.isatty() else heading)
    # Indented, so that no text can pass for the heading of another message.
    body = "\n".join(paragraphs(message)).replace("\n", "\n  ")
    say(f"  {body}\n", lines=True)


@click.command()
@session_argument
@store_option()
@click.option("-n", "last", type=_COUNT, default=10, metavar="N", help="Start N events back (10).")
@click.option("--after", metavar="CURSOR|SEQ", help="Start after this event.")
@json_option
def tail(session_id: str, store: str, last: int, after: str | None, as_json: bool) -> None:
    """Print a session's events as they happen, until Ctrl-C."""
    is_seq = after is not None and after.isascii() and after.isdigit() and len(after) < 19
    run(_tail, store, session_id, last, int(after or 0) if is_seq else after, as_json)


async def _tail(
    store: str, session_id: str, last: int, after: int | str | None, as_json: bool
) -> None:
    async with existing_bus(store) as bus:
        session = bus.session(session_id)
        info = await session.info()
        if info is None and not after:
            warn(f"there is no session {session_id!r} yet; waiting for it")
        start = max((info.seq if info else 0) - last, 0) if after is None else after
        async with session.follow(start) as feed:
            has_begun = False
            async for event in feed:
                if isinstance(event, Snapshot):
                    if has_begun:  # It follows an erasure, which has been printed.
                        continue
                    raise NotFoundError(f"session {session_id!r} has no event {start!r}")
                has_begun = True
                if as_json:
                    say_json(event.to_dict())
                else:
                    say(f"{local_time(event.at)} {event.seq:>5}  {event.type:<16} {summary(event)}")


@click.command()
@session_argument
@click.argument("new_id", metavar="NEW")
@store_option()
@click.option("--seq", type=_COUNT, metavar="N", help="Copy only up to event N.")
def fork(session_id: str, new_id: str, store: str, seq: int | None) -> None:
    """Copy a session into a new one."""
    run(_fork, store, session_id, new_id, seq)


async def _fork(store: str, session_id: str, new_id: str, seq: int | None) -> None:
    async with existing_bus(store) as bus:
        session = await existing_session(bus, session_id)
        state = await (await session.fork(new_id, seq)).snapshot()
    say(f"Forked {session_id} into {new_id}, with {counted(len(state.messages), 'message')}.")
