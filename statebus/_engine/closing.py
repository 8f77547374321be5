"""The order in which a bus shuts down, so that what can be kept is."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import anyio

from statebus._engine.core import Core
from statebus._engine.delivery.mailbox import Mailbox
from statebus._engine.durable.answers import call_of
from statebus._engine.plugin import Plugin, call_hook
from statebus._engine.runtime.tasks import cancel_jobs, wait_for_jobs
from statebus._state.subscribers import Subscription, name_of
from statebus.errors import SubscriberTimeoutError

#: Seconds for cancelled work to store what it has, and for subscribers to hear of that.
_LAST_CALL = 1.0
#: Seconds for the ends of turns, and again for the last commits, to reach a slow store.
_LAST_COMMIT = 6.0


async def close(core: Core, plugins: Sequence[tuple[Plugin, Sequence[Subscription]]]) -> None:
    """Take every step, whatever the ones before it raised, and then raise the first such error.

    That error may be a plugin's `SystemExit`, or asyncio's cancellation, which no shield stops.
    """
    steps: list[Callable[[Core], Awaitable[None]]] = [
        _stop_sweeps,
        _drain_workers,
        _let_work_finish,
        _stop_durables,
        _cancel_work,
        partial(_end_turns, more_may_start=True),  # A plugin's stop() may run a turn.
        *(
            step
            for plugin, subscriptions in reversed(plugins)
            for step in (partial(_unsubscribe, subscriptions), partial(_stop_plugin, plugin))
        ),
        _end_turns,
        _finish_commits,
        _stop_tasks,
        _close_store,
    ]
    errors: list[BaseException] = []
    for step in steps:
        try:
            with anyio.CancelScope(shield=True):
                await step(core)
        except GeneratorExit:
            raise
        except BaseException as error:
            errors.append(error)
    await core.tasks.join_all()
    if errors:
        raise errors[0]


async def _stop_sweeps(core: Core) -> None:
    """A cancelled sweep still needs the bus, to finish its commit and free its session."""
    await cancel_jobs(core.sweeps, _LAST_CALL)


async def _drain_workers(core: Core) -> None:
    """This comes early, so that a step which is finishing still has the whole bus."""
    if core.workers:
        async with anyio.create_task_group() as tasks:
            for worker in core.workers:
                tasks.start_soon(worker.drain)


async def _let_work_finish(core: Core) -> None:
    """Other processes can keep durable subscribers busy for ever, so they stop here.

    For the same reason, only the last wait covers the work that their handlers spawn.
    """
    outstanding, spawned = core.publisher.outstanding, core.spawner.running
    with anyio.move_on_after(core.options.close_timeout):
        await core.pipeline.idle()
        await outstanding.wait()
        _end_waits(core)
        while jobs := [one.job for one in spawned.values() if not call_of(one.cause)]:
            await wait_for_jobs(jobs)
            await outstanding.wait()
        await core.durables.drain()
        core.durables.stop()
        await core.durables.stopped()
        while spawned or outstanding:
            await core.spawner.wait()
            await core.pipeline.idle()
            await outstanding.wait()


async def _stop_durables(core: Core) -> None:
    """Cancel the handlers that stay busy, and give the store time to save what the rest did."""
    core.durables.stop()
    for patience in (_LAST_CALL, 3 * _LAST_CALL):
        with anyio.move_on_after(patience):
            await core.durables.stopped()
        core.durables.abort()


async def _cancel_work(core: Core) -> None:
    """Cancel, and name, the subscribers and the spawned work that missed the deadline."""
    _end_waits(core)
    late = [mailbox for mailbox in core.publisher.mailboxes if mailbox.lag]
    running = list(core.spawner.running.values())
    errors = [_give_up_on(core, mailbox) for mailbox in late]
    for job, fn, _ in running:
        job.scope.cancel()
        error = SubscriberTimeoutError(f"{name_of(fn)} was still running when the bus closed")
        errors.append(partial(core.publisher.report, error, None, fn))
    for report in errors:
        report()
    if errors:
        with anyio.move_on_after(_LAST_CALL):
            await core.spawner.wait()
            await core.publisher.outstanding.wait()


async def _end_turns(core: Core, more_may_start: bool = False) -> None:
    """Interrupt the turns of other tasks, and end those whose bodies do not leave at once."""
    turns, core.takes_turns = list(core.open_turns), False
    for turn in turns:
        turn.interrupt()
    for patience in (_LAST_CALL, _LAST_COMMIT) if turns else ():
        with anyio.move_on_after(patience):
            for turn in turns:
                await turn.released.wait()
        for turn in turns:
            turn.end()
    core.open_turns.clear()
    core.takes_turns = more_may_start


async def _unsubscribe(subscriptions: Sequence[Subscription], core: Core) -> None:
    """Let a plugin hear what those that stopped before it wrote, and then nothing more."""
    try:
        with anyio.move_on_after(_LAST_CALL):
            await core.publisher.outstanding.wait()
    finally:
        before = set(core.publisher.mailboxes)
        for subscription in subscriptions:
            subscription.close()
    closed = before.difference(core.publisher.mailboxes)
    with anyio.move_on_after(_LAST_CALL):  # Its `stop` may close what a handler is still using.
        await wait_for_jobs(job for box in closed for job in box.workers)


async def _stop_plugin(plugin: Plugin, core: Core) -> None:
    try:
        with anyio.move_on_after(core.options.close_timeout) as deadline:
            await call_hook(plugin.stop)
        if deadline.cancelled_caught:
            raise SubscriberTimeoutError(f"{name_of(plugin.stop)} missed the closing deadline")
    except Exception as error:
        core.publisher.report(error, None, plugin.stop)


async def _finish_commits(core: Core) -> None:
    with anyio.move_on_after(_LAST_CALL):
        await core.publisher.outstanding.wait()
    core.lifetime.open = False
    _end_waits(core)
    with anyio.move_on_after(_LAST_COMMIT):
        await core.pipeline.idle()


async def _stop_tasks(core: Core) -> None:
    core.lifetime.open = False
    _end_waits(core)
    for mailbox in core.publisher.mailboxes:
        mailbox.close()
    await core.tasks.stop(_LAST_CALL)


async def _close_store(core: Core) -> None:
    core.cache.sweep(idle=0)
    await core.store.close()


def _end_waits(core: Core) -> None:
    """End feeds once they have caught up, and turns that wait on a person."""
    core.lifetime.closing = True
    for tail in core.heads.tails.values():
        tail.wake()
    for stop in list(core.lifetime.on_closing):
        stop()


def _give_up_on(core: Core, mailbox: Mailbox) -> Callable[[], None]:
    """Stop a mailbox, and return what reports that."""
    error = SubscriberTimeoutError(
        f"{name_of(mailbox.handler)} had {mailbox.lag} events left after the closing deadline of "
        f"{core.options.close_timeout:g} seconds; make it quicker, or raise close_timeout="
    )
    event = next(iter(mailbox.handling.values()), None)
    mailbox.close()
    for job in mailbox.workers:
        job.scope.cancel()
    return partial(core.publisher.report, error, event, mailbox.handler)
