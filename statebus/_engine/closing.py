"""The order in which a bus shuts down, so that what can be kept is."""

from collections.abc import Sequence

import anyio

from statebus._engine.core import Core
from statebus._engine.mailbox import Mailbox
from statebus._engine.plugin import Plugin, call_hook
from statebus._engine.spawning import Spawned
from statebus._state.subscribers import Subscription, name_of
from statebus.errors import SubscriberTimeoutError

#: Seconds for cancelled work to store what it has, and for subscribers to hear of that.
_LAST_CALL = 1.0
_LAST_COMMIT = 10.0


async def wind_down(core: Core, spawned: Spawned, mailboxes: Sequence[Mailbox]) -> None:
    """Let subscribers and spawned work finish, and cancel and name those that miss the deadline."""
    with anyio.move_on_after(core.options.close_timeout):
        await core.committer.idle()
        await core.outstanding.wait()
        _end_waits(core)
        while spawned.running or core.outstanding:
            await spawned.wait()
            await core.committer.idle()
            await core.outstanding.wait()
        return
    _end_waits(core)
    for mailbox in list(mailboxes):
        if mailbox.lag:
            _give_up_on(core, mailbox)
    for job, fn in list(spawned.running.values()):
        error = SubscriberTimeoutError(f"{name_of(fn)} was still running when the bus closed")
        core.subscribers.report(error, None, fn)
        job.scope.cancel()
    with anyio.move_on_after(_LAST_CALL):
        await spawned.wait()
        await core.outstanding.wait()


async def stop_plugin(core: Core, plugin: Plugin, subscriptions: Sequence[Subscription]) -> None:
    """Let a plugin hear what those that stopped before it wrote, and then nothing more."""
    with anyio.move_on_after(_LAST_CALL):
        await core.outstanding.wait()
    for subscription in subscriptions:
        subscription.close()
    try:
        with anyio.move_on_after(core.options.close_timeout):
            await call_hook(plugin.stop)
            return
        raise SubscriberTimeoutError(f"{name_of(plugin.stop)} missed the closing deadline")
    except Exception as error:
        core.subscribers.report(error, None, plugin.stop)


async def close(core: Core, mailboxes: Sequence[Mailbox]) -> None:
    """Finish the commits that have begun, end every task and close the store."""
    try:
        with anyio.move_on_after(_LAST_CALL):
            await core.outstanding.wait()
        core.open = False
        _end_waits(core)
        with anyio.move_on_after(_LAST_COMMIT):
            await core.committer.idle()
    finally:
        core.open = False
        for mailbox in mailboxes:
            mailbox.close()
        try:
            await core.tasks.stop(_LAST_CALL)
        finally:
            core.lives.sweep(idle=0)
            await core.store.close()


def _end_waits(core: Core) -> None:
    """End feeds once they have caught up, and turns that wait on a person."""
    core.closing = True
    for tail in core.tails.all.values():
        tail.moved.ring()
    for stop in list(core.on_closing):
        stop()


def _give_up_on(core: Core, mailbox: Mailbox) -> None:
    error = SubscriberTimeoutError(
        f"{name_of(mailbox.handler)} had {mailbox.lag} events left after the closing deadline of "
        f"{core.options.close_timeout:g} seconds; make it quicker, or raise close_timeout="
    )
    core.subscribers.report(error, next(iter(mailbox.handling.values()), None), mailbox.handler)
    mailbox.close()
    for job in mailbox.workers:
        job.scope.cancel()
