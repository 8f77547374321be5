"""Runs in worker processes that are killed, replaced, or crashed by their own agent.

STATEBUS_LONG=1 makes it 100 kills and 100 deploys, and gives a crashing run the default retries.
"""

import collections
import itertools
import random

import anyio
import pytest

from statebus import Message, StateBus
from tests.engine.support import DEADLINE, LONG
from tests.faults.fleet import Fleet, answer_to
from tests.runs.support import events, run_endings

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900 if LONG else 180)]

SESSIONS = [f"s{n}" for n in range(50)]
MESSAGES = [f"m{n}" for n in range(5)]
ROUNDS, PACE = (100, 0.5) if LONG else (6, 0.12)
CRASHES = ["crash_at_once", "crash_in_reply", "crash_in_safe_tool", "crash_in_tool"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def disturb(bus, fleet, replace):
    """Send every message, and meanwhile have workers replaced: in a reply, in a tool, or anyhow."""

    async def send(session_id, message_ids):
        for message_id in message_ids:
            await bus.session(session_id).send(Message.user("work", id=message_id))

    async def busy_with(kind):
        with anyio.move_on_after(2):
            while kind:
                pids = {pid for pid, _, _ in fleet.unfinished(kind)}
                if busy := [worker for worker in fleet.workers if worker.pid in pids]:
                    return busy
                await anyio.sleep(0.01)
        return fleet.workers

    sends = list(itertools.product(SESSIONS, MESSAGES))
    for _ in range(3):
        await fleet.start()
    for n, kind in zip(range(ROUNDS), itertools.cycle(["tool", "reply", None])):
        batch = sends[n * len(sends) // ROUNDS : (n + 1) * len(sends) // ROUNDS]
        async with anyio.create_task_group() as tasks:
            for session_id, group in itertools.groupby(batch, lambda pair: pair[0]):
                tasks.start_soon(send, session_id, [message_id for _, message_id in group])
        await anyio.sleep(random.uniform(0, PACE))
        await replace(random.choice(await busy_with(kind)))
    with anyio.fail_after(4 * DEADLINE):
        for session_id in SESSIONS:
            await bus.session(session_id).answered()


async def check_answers(bus, fleet):
    """Check every transcript against the journal, and count what happened."""
    ran = collections.Counter(row[1:] for row in fleet.noted("tool"))
    returned = {row[1:] for row in fleet.noted("tool done")}
    assert set(ran.values()) == {1}
    counts = collections.Counter({"tools run": len(ran)})
    for session in map(bus.session, SESSIONS):
        assert await run_endings(session) == [(id, "completed") for id in MESSAGES]
        messages = (await session.snapshot()).messages
        starts = [n for n, message in enumerate(messages) if message.source.kind == "user"]
        assert [messages[n].id for n in starts] == MESSAGES
        for start, end in itertools.pairwise([*starts, len(messages)]):
            asked, *rest = messages[start:end]
            replies = [one for one in rest if one.role == "assistant" and not one.tool_calls]
            assert "".join(reply.text for reply in replies) == answer_to(asked.id)
            assert all(reply.interrupted for reply in replies[:-1])
            [result] = [r for one in rest for r in one.tool_results if r.error_type != "not_run"]
            if result.is_error:
                assert result.error_type == "outcome_unknown"
                counts["tools cut"] += ran[session.id, asked.id]
            else:
                assert result.content == f"receipt {asked.id}"
                assert (session.id, asked.id) in returned
            counts["answers"] += 1
            counts["replies cut"] += sum(one.interrupted for one in rest)
            counts["replies continued"] += len(replies) > 1
        counts.update(f"turns {event.outcome}" for event in await events(session, "turn_ended"))
    return counts


async def test_under_random_kills_each_message_is_answered_once_and_in_order(durable, tmp_path):
    async def replace(worker):
        fleet.kill(worker)
        for kind in ("reply", "tool"):
            landed[f"kills in a {kind}"] += any(r[0] == worker.pid for r in fleet.unfinished(kind))
        await fleet.start()

    landed = collections.Counter()
    # Chance alone may hit one run many times in a row, which must not end it here.
    with Fleet(durable, tmp_path, pace=PACE, lease=1, retries=ROUNDS) as fleet:
        async with StateBus(durable) as bus:
            await disturb(bus, fleet, replace)
            counts = await check_answers(bus, fleet)
    print(dict(counts | landed))
    # Where a kill lands is chance, so only many kills are sure to cut both kinds of work.
    assert counts["turns abandoned"] and sum(landed.values())
    if LONG:
        assert min(landed.values()) >= ROUNDS // 6
        assert counts["tools cut"] and counts["replies continued"]


async def test_rolling_deploys_cut_no_tool_and_no_reply_short(durable, tmp_path):
    async def replace(worker):
        await fleet.terminate(worker)
        await fleet.start()
        await fleet.exited(worker)

    with Fleet(durable, tmp_path, pace=PACE, lease=120, retries=0) as fleet:
        async with StateBus(durable) as bus:
            await disturb(bus, fleet, replace)
            counts = await check_answers(bus, fleet)
            gaps = []
            for session in map(bus.session, SESSIONS):
                ends, starts = [await events(session, f"turn_{e}") for e in ("ended", "started")]
                gaps += [
                    (start.at - end.at).total_seconds()
                    for end, start in zip(ends, starts[1:], strict=False)
                    if end.outcome == "interrupted"
                ]
    print(dict(counts), "longest handover:", max(gaps))
    assert not fleet.unfinished("tool") and not fleet.unfinished("reply")
    assert counts["tools run"] == counts["answers"] == counts["turns completed"]
    assert counts["tools cut"] == counts["replies cut"] == counts["turns abandoned"] == 0
    assert max(gaps) < 15


async def test_an_agent_that_always_crashes_ends_in_error_and_takes_no_other_with_it(
    durable, tmp_path
):
    async def crash_by(way):
        """Each way has workers of its own, so that the four can share their waiting."""
        where = {"way": way}
        guilty, *innocent = sessions = [bus.session(f"{way} {n}") for n in range(4)]
        options = {"pace": 1 if LONG else 0.4, "lease": 0.6, "retries": retries, "where": where}
        with Fleet(durable, tmp_path / way, **options) as fleet:
            for session in sessions:
                await session.set_metadata(where)
            for session in innocent:
                await session.send(Message.user("work", id="slow"))
            await guilty.send(Message.user(way, id=way))
            async with anyio.create_task_group() as tasks:
                fleet.launch()
                if LONG:
                    fleet.launch()
                tasks.start_soon(fleet.replace_the_dead)
                with anyio.fail_after(2 * DEADLINE):
                    states = [await session.answered() for session in sessions]
                    await guilty.send(Message.user("hello", id="next"))
                    await guilty.answered()
                tasks.cancel_scope.cancel()
        assert [state.status for state in states] == ["error", "idle", "idle", "idle"]
        assert await run_endings(guilty) == [(way, "error"), ("next", "completed")]
        assert 1 < len(fleet.noted("crash")) <= retries + 1
        hit = 0
        for session, state in zip(innocent, states[1:], strict=True):
            assert "".join(one.text for one in state.messages[1:]) == answer_to("slow")
            hit += sum(end.outcome == "abandoned" for end in await events(session, "turn_ended"))
        print(way, {"crashes": len(fleet.noted("crash")), "innocent turns cut": hit})
        hits.append(hit)

    retries, hits = 5 if LONG else 2, []
    async with StateBus(durable) as bus, anyio.create_task_group() as ways:
        for way in CRASHES:
            ways.start_soon(crash_by, way)
    assert sum(hits)
