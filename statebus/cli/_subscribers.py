"""``statebus subscribers``."""

from typing import Any

import click

from statebus import Subscriber, SubscriberInfo
from statebus.cli._options import json_option, store_option
from statebus.cli._output import counted, say, say_json
from statebus.cli._running import run
from statebus.cli._store import existing_bus

#: Parked events that the table shows of each name, unless that name alone was asked for.
_PARKED_SHOWN = 10


@click.command()
@click.argument("name", required=False)
@store_option()
@click.option("--retry", is_flag=True, help="Try parked events again: all, or --session's.")
@click.option("--skip", is_flag=True, help="Pass over the parked event of --session for good.")
@click.option("--rewind", is_flag=True, help="Deliver --session, or --all, again from the start.")
@click.option("--remove", is_flag=True, help="Forget the subscriber and how far it has read.")
@click.option("--session", metavar="ID", help="The session to retry, skip or rewind.")
@click.option("--through", type=int, metavar="SEQ", help="Skip up to this event, parked or not.")
@click.option("--all", "everything", is_flag=True, help="Rewind every session.")
@click.option("--force", is_flag=True, help="Remove a name although it has live workers.")
@json_option
def subscribers(
    name: str | None,
    store: str,
    session: str | None,
    through: int | None,
    everything: bool,
    force: bool,
    as_json: bool,
    **actions: bool,
) -> None:
    """Show durable subscribers' workers, lag and parked events, or act on the one called NAME."""
    chosen = [action for action, is_given in actions.items() if is_given]
    action = chosen[0] if chosen else None
    has_session = session is not None
    mistakes = {
        "Give only one of --retry, --skip, --rewind and --remove.": len(chosen) > 1,
        f"--{action} needs a subscriber's NAME.": action and name is None,
        "--session goes with --retry, --skip or --rewind.": has_session
        and action in (None, "remove"),
        "--all goes with --rewind.": everything and action != "rewind",
        "--through goes with --skip.": through is not None and action != "skip",
        "--force goes with --remove.": force and action != "remove",
        "--skip needs --session.": action == "skip" and not has_session,
        "--rewind needs either --session or --all.": action == "rewind"
        and has_session == everything,
    }
    for complaint, is_made in mistakes.items():
        if is_made:
            raise click.UsageError(complaint, click.get_current_context())
    if action is None or name is None:
        run(_show, store, name, as_json)
    else:
        run(_act, store, name, action, session, through, force, as_json)


async def _show(store: str, name: str | None, as_json: bool) -> None:
    async with existing_bus(store) as bus:
        found = await bus.subscribers() if name is None else [await bus.subscriber(name).info()]
    if as_json:
        for info in found:
            say_json(_as_dict(info))
    elif not found:
        say("The store has no durable subscribers.")
    else:
        say(f"{'WORKERS':>7}  {'SEEN':>9}  {'LAG':>9}  {'PARKED':>6}  SUBSCRIBER")
        for info in found:
            _print_info(info, _PARKED_SHOWN if name is None else len(info.parked))


def _as_dict(info: SubscriberInfo) -> dict[str, Any]:
    return info._asdict() | {"parked": [event._asdict() for event in info.parked]}


def _print_info(info: SubscriberInfo, most: int) -> None:
    seen = "now" if info.workers else _ago(info.idle)
    say(f"{info.workers:>7}  {seen:>9}  {info.lag:>9}  {len(info.parked):>6}  {info.name}")
    for session_id, seq, error in info.parked[:most]:
        place = "the notice of its removal" if seq is None else f"event {seq}"
        say(f"{'':>9}session {session_id!r} is parked at {place}: {error}")
    if len(info.parked) > most:
        say(f"{'':>9}and {len(info.parked) - most:,} more; give the subscriber's name to see all")


def _ago(seconds: float) -> str:
    for unit, size in ("d", 86_400), ("h", 3600), ("min", 60):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} ago"
    return f"{seconds:.0f}s ago"


async def _act(
    store: str,
    name: str,
    action: str,
    session: str | None,
    through: int | None,
    force: bool,
    as_json: bool,
) -> None:
    async with existing_bus(store) as bus:
        subscriber, count = bus.subscriber(name), 1
        if action == "retry":
            count = await subscriber.retry(session)
            outcome = f"{name} will try {counted(count, 'parked event')} again."
        elif action == "rewind":
            count = await subscriber.rewind(session)
            outcome = f"{name} will hear {counted(count, 'session')} again from the start."
        elif action == "skip" and session is not None:
            await subscriber.skip(session, through)
            skipped = "the parked event" if through is None else f"through event {through}"
            outcome = f"{name} has skipped {skipped} of {session}."
        else:
            await _remove(subscriber, force)
            outcome = f"Removed {name}."
    if as_json:
        say_json({"name": name, "action": action, "count": count})
    else:
        say(outcome)


async def _remove(subscriber: Subscriber, force: bool) -> None:
    if not force and (workers := (await subscriber.info()).workers):
        raise click.ClickException(
            f"subscriber {subscriber.name!r} has {counted(workers, 'live worker')}; "
            "stop its workers first, or pass --force"
        )
    await subscriber.remove()
