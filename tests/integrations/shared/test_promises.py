"""What every adapter promises, with each real framework and one scripted model."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from statebus import Message, Plugin, Rule, StateBus, Usage, guard
from statebus.errors import RefusedError
from statebus.events import RecordStored, ReplyDelta, ToolStarted, TurnEnded, TurnStarted
from statebus.integrations.kit import connect
from statebus.plugins import Worker
from tests.integrations.script import USAGE, Outcome, Script
from tests.integrations.shared.agent import agent_process, driver_of
from tests.integrations.shared.support import assert_fit_for_a_model, is_digging, is_telling, until

pytestmark = pytest.mark.anyio
WAITING, STOPPED = Outcome("waiting"), Outcome("stopped")
TALK = ["Hi", "weather", "two cities", "Bye"]


@pytest.fixture
def driver(framework, file, script):
    return driver_of(framework)(file, script)


def answer(text):
    return Outcome("answered", text)


def outline(state):
    return [
        (m.role, m.text, [c.name for c in m.tool_calls], [r.text for r in m.tool_results])
        for m in state.messages
    ]


async def whole_log(session):
    events = await session.history()
    values = [repr(event.value) for event in events if isinstance(event, RecordStored)]
    return json.dumps([event.to_dict() for event in events]) + "".join(values)


async def test_outputs_and_the_models_input_are_as_without_us(framework, durable, script, tmp_path):
    (tmp_path / "alone").mkdir()
    alone = driver_of(framework)(None, plain := Script(tmp_path / "alone"))
    driver = driver_of(framework)(durable, script)
    try:
        for text in [*TALK, "pay"]:
            assert await driver.arun("s", text) == await alone.arun("s", text)
        assert (
            await driver.approve("s") == await alone.approve("s") == answer("The tool said: Paid 5")
        )
        assert script.requests == plain.requests
        assert sorted(script.tool_runs) == sorted(plain.tool_runs)
        connect(durable).close()
        assert await driver_of(framework)(durable, script).stored("s") == driver.held("s")
    finally:
        connect(durable).close()
    async with StateBus(durable) as bus:
        state = await bus.session("s").snapshot()
    replies = len(script.requests)
    assert state.usage == Usage(USAGE[0] * replies, USAGE[1] * replies)
    assert [record.outcome for record in state.tool_calls.values()] == ["success"] * 4
    assert state.status == "idle"


async def test_the_transcript_has_each_message_once_and_no_record_repeats_it(driver, session):
    await driver.arun("s", "A question of our own")
    await driver.arun("s", "weather")
    assert outline(await session.snapshot()) == [
        ("user", "A question of our own", [], []),
        ("assistant", "You said A question of our own after 0 items.", [], []),
        ("user", "weather", [], []),
        ("assistant", "One moment.", ["get_weather"], []),
        ("user", "", [], ["Sunny in Oslo"]),
        ("assistant", "The tool said: Sunny in Oslo", [], []),
    ]
    events = await session.history()
    records = b"".join(event.value for event in events if isinstance(event, RecordStored))
    assert b"after 0 items" not in records and b"The tool said" not in records
    assert {TurnStarted, ReplyDelta, ToolStarted} <= {type(event) for event in events}


async def test_another_process_watches_and_stops_sync_and_async_runs(
    framework, file, script, session
):
    with agent_process(framework, file, script) as agent:
        for how in ("async", "sync"):
            agent.start("s", "story", how)
            seen = await until(session, is_telling)
            assert seen.status == "running"
            assert await session.cancel()
            assert await agent.outcome() == STOPPED
            state = await until(session, lambda state: state.turn_id is None)
            assert state.messages[-1].interrupted
            assert state.messages[-1].text.startswith(seen.draft.text)
            assert (await agent.run("s", "Hi", how)).status == "answered"
        agent.start("s", "dig")
        await until(session, is_digging)
        await session.cancel()
        script.open_gate()
        assert await agent.outcome() == STOPPED
        assert (await agent.run("s", "Hi")).status == "answered"
    for seen in script.requests:
        assert_fit_for_a_model(seen)
    ends = [event.outcome for event in await session.history() if isinstance(event, TurnEnded)]
    assert ends == ["cancelled", "completed"] * 3
    assert script.tool_runs == ["dig 3"]


async def test_an_approval_and_a_kill_in_a_reply_or_a_tool_are_survived(
    framework, file, script, driver
):
    async with StateBus(file) as bus:
        paying, telling, digging = map(bus.session, ("paying", "telling", "digging"))
        with (
            agent_process(framework, file, script) as first,
            agent_process(framework, file, script) as second,
        ):
            assert await first.run("paying", "pay") == WAITING
            first.start("telling", "story")
            second.start("digging", "dig", "sync")
            seen = (await until(telling, is_telling)).draft.text
            await until(digging, is_digging)
            while "dig 3" not in script.tool_runs:
                await anyio.sleep(0.01)
            first.kill()
            second.kill()
        script.open_gate()

        assert [info.id for info in await bus.sessions(status="waiting")] == ["paying"]
        await paying.approve((await paying.snapshot()).open_calls[0].call.key)
        assert await driver.arun("paying", None) == answer("The tool said: Paid 5")

        assert (await driver.arun("telling", "Hi")).status == "answered"
        question, cut, again, _ = (await telling.snapshot()).messages
        assert (question.text, cut.interrupted, again.text) == ("story", True, "Hi")
        assert cut.text.startswith(seen)
        assert script.requests[-1][0] == ("user", "story")

        assert (await driver.arun("digging", "Hi")).status == "answered"
        (record,) = (await digging.snapshot()).tool_calls.values()
        assert record.outcome == "unknown"
        assert [kind for kind, _ in script.requests[-1]][-3:] == ["call", "result", "user"]
    assert sorted(script.tool_runs) == ["dig 3", "pay 5"]


@pytest.mark.parametrize("decision", ["edit", "deny", "move on"])
async def test_each_answer_to_an_approval_reaches_the_framework(driver, script, session, decision):
    assert await driver.arun("s", "pay") == WAITING
    assert await driver.arun("s", None) == WAITING
    state = await session.snapshot()
    assert (state.status, len(script.requests), script.tool_runs) == ("waiting", 1, [])
    key = state.open_calls[0].call.key
    if decision == "edit":
        await session.approve(key, input={"amount": 4})
        assert await driver.arun("s", None) == answer("The tool said: Paid 4")
    elif decision == "deny":
        await session.deny(key, "Too dear.")
        assert "Too dear." in (await driver.arun("s", None)).text
    else:
        assert (await driver.arun("s", "Never mind")).text.startswith("You said Never mind")
    assert_fit_for_a_model(script.requests[-1])
    state = await session.snapshot()
    outcome = {"edit": "success", "deny": "denied", "move on": "not_run"}[decision]
    assert (state.status, state.tool_calls[key].outcome) == ("idle", outcome)
    assert script.tool_runs == ["pay 4"] * (decision == "edit")


async def test_a_run_with_no_input_does_not_answer_twice(driver, script, session):
    await driver.arun("s", "Hi")
    with suppress(Exception):  # A framework may refuse it.
        await driver.arun("s", None)
    assert (len(script.requests), len((await session.snapshot()).messages)) == (1, 2)


async def test_overlapping_runs_take_turns_in_sync_and_async_calls(driver, script, session):
    with ThreadPoolExecutor(3) as threads:
        blocking = [threads.submit(driver.run, "s", f"sync {n}") for n in range(3)]
        async with anyio.create_task_group() as tasks:
            for n in range(3):
                tasks.start_soon(driver.arun, "s", f"async {n}")
        for future in blocking:
            await anyio.to_thread.run_sync(future.result)
    texts = [message.text for message in (await session.snapshot()).messages]
    assert texts[1::2] == [
        f"You said {text} after {2 * n} items." for n, text in enumerate(texts[::2])
    ]
    assert len(set(texts[::2])) == 6


async def test_erasing_and_deleting_reach_the_frameworks_records(driver, script, session):
    for text in ("My password is hunter2", "weather", "pay"):
        await driver.arun("s", text)
    for message in (await session.snapshot()).messages[:2]:
        await session.erase(message.id)
    assert "hunter2" not in await whole_log(session)
    assert "hunter2" not in repr(await driver.stored("s"))
    assert (await driver.arun("s", "Hi")).status == "answered"
    assert "hunter2" not in repr(script.requests[-1]) + await whole_log(session)
    assert ("result", "Sunny in Oslo") in script.requests[-1]
    assert_fit_for_a_model(script.requests[-1])

    await session.delete()
    assert await driver.arun("s", "Hi") == answer("You said Hi after 0 items.")


async def test_a_fork_goes_on_by_itself(driver, session):
    await driver.arun("s", "Hi")
    await session.fork("fork")
    await driver.arun("s", "weather")
    assert await driver.arun("fork", "Again") == answer("You said Again after 2 items.")


class Strict(Plugin):
    @guard
    def check(self, session_id, message):
        if message.text == "forbidden":
            raise RefusedError("not here")
        if "Sunny" in message.text:
            return message.replace(content=message.text.replace("Sunny", "Grey"))
        return None


async def test_guards_and_deny_rules_hold(framework, file, script):
    async with StateBus(file, plugins=[Strict()]) as bus:
        driver, session = driver_of(framework)(bus, script), bus.session("s")
        with pytest.raises(RefusedError):
            await driver.arun("s", "forbidden")
        assert not script.requests
        await driver.arun("s", "weather")
        await session.set_permissions([Rule("deny", "get_weather")])
        await driver.arun("s", "weather")
        state = await session.snapshot()
    assert ("assistant", "The tool said: Grey in Oslo") in script.requests[-1]
    assert "forbidden" not in repr(script.requests)
    assert [record.outcome for record in state.tool_calls.values()] == ["success", "denied"]
    assert script.tool_runs == ["get_weather Oslo"]


async def test_a_worker_runs_the_framework_for_sent_messages(driver, file, script):
    failures = []

    async def agent(turn):
        await driver.arun(turn.session.id, None)

    worker = Worker(agent, retries=0)
    async with StateBus(file, plugins=[worker], on_error=lambda *a: failures.append(a)) as bus:
        session = bus.session("s")
        for text in ("Hi", "pay"):
            await session.send(Message.user(text))
        state = await until(
            session, lambda s: failures or (s.status == "waiting" and not s.turn_id)
        )
        assert not failures
        await session.approve(state.open_calls[0].call.key)
        assert (await session.answered()).messages[-1].text == "The tool said: Paid 5"
        await session.regenerate(state.messages[1].id)
        state = await session.answered()
    assert not failures
    assert [message.text for message in state.messages] == ["Hi", "You said Hi after 0 items."]
    assert script.tool_runs == ["pay 5"]
