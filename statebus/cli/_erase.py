"""``statebus erase`` and ``rm``."""

from datetime import datetime

import click

from statebus import Session, StateBus
from statebus.cli._options import metadata_filter, moment, store_option
from statebus.cli._output import counted, say, warn
from statebus.cli._running import run
from statebus.cli._store import PAGE, existing_bus, existing_session, with_descendants


@click.command()
@click.argument("session_id", metavar="SESSION")
@click.argument("message_id", metavar="[MESSAGE]", required=False)
@store_option()
@click.option(
    "--before",
    callback=moment,
    metavar="TIME",
    help="Erase every message from before this day or time (UTC by default).",
)
def erase(session_id: str, message_id: str | None, store: str, before: datetime | None) -> None:
    """Erase a message's content for good, in a session and in its forks.

    `show --json` and `search --json` give the ids of messages.
    """
    if (message_id is None) == (before is None):
        raise click.UsageError("Give a MESSAGE or --before TIME.", click.get_current_context())
    run(_erase, store, session_id, message_id, before)


async def _erase(
    store: str, session_id: str, message_id: str | None, before: datetime | None
) -> None:
    async with existing_bus(store) as bus:
        session = await existing_session(bus, session_id)
        if (await session.snapshot()).turn_id is not None:
            warn(f"session {session_id!r} is in a turn, and erasing waits for that to end")
        count = await session.erase(message_id, before=before)
    say(f"Erased {counted(count, 'message')} in {session_id}.")


@click.command()
@click.argument("session_ids", metavar="[SESSION]...", nargs=-1)
@store_option()
@click.option(
    "--where", multiple=True, metavar="KEY=TEXT", help="Every session with this metadata."
)
def rm(session_ids: tuple[str, ...], store: str, where: tuple[str, ...]) -> None:
    """Delete sessions and their children for good. If one is not there, none is deleted.

    `ls` with the same --where lists what would go.
    """
    if bool(session_ids) == bool(where):
        raise click.UsageError("Give SESSION... or --where KEY=TEXT.", click.get_current_context())
    run(_remove, store, session_ids, metadata_filter(where))


async def _remove(store: str, session_ids: tuple[str, ...], where: dict[str, str]) -> None:
    async with existing_bus(store) as bus:
        for session in [await existing_session(bus, id) for id in dict.fromkeys(session_ids)]:
            await _delete(bus, session)
        if where and not await bus.sessions(1, where=where):
            raise click.ClickException("no session has that metadata; `statebus ls` lists them")
        while where and (page := await bus.sessions(PAGE, where=where)):
            for info in page:
                await _delete(bus, bus.session(info.id))


async def _delete(bus: StateBus, session: Session) -> None:
    _, *descendants = await with_descendants(bus, [session.id])
    if await session.delete():
        say(f"Deleted {session.id}.")
    for id in descendants:
        if await bus.store.describe(id) is None:
            say(f"Deleted {id}, which descended from it.")
