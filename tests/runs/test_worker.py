"""Workers in one process. tests/faults kills them."""

import anyio
import pytest

from statebus import Message, Plugin, StateBus, on
from statebus.errors import InvalidValueError, StepLimitError
from statebus.formats.files import import_file
from statebus.plugins import Worker
from statebus.stores import Store
from statebus.values import dump_json
from tests.engine.support import Gate, Tapped, eventually, folded, reached, reopened
from tests.loop.support import endings, statuses
from tests.runs.support import Counted, Model, answered, events, run_endings, say, texts, working

pytestmark = pytest.mark.anyio


async def parked(session):
    state = await reached(session, lambda s: s.status == "waiting" and s.turn_id is None)
    return [record.call.key for record in state.open_calls]


async def test_each_message_gets_its_own_turn_in_order(target, session):
    await say(session, "a")  # No worker is alive yet.
    async with working(target, Model({"t": Counted()})), working(target, Model({"t": Counted()})):
        for text in ("use t", "c"):
            await say(session, text)
        state = await answered(session)
    assert texts(state) == ["a", "re: a", "use t", "t()", "ok", "re: use t", "c", "re: c"]
    assert await endings(session) == ["completed"] * 3
    assert await run_endings(session) == [(id, "completed") for id in ("a", "use t", "c")]
    assert state == folded("s", await session.history())


async def test_only_sent_sessions_with_the_metadata_are_touched(target, bus):
    by_hand, other, mine = (bus.session(id) for id in ("by hand", "other", "mine"))
    for session, team in ((by_hand, "x"), (other, "y"), (mine, "x")):
        await session.set_metadata(team=team)
    await by_hand.add_message(Message.user("hi"))
    await say(other, "hi")
    async with working(target, Model(), where={"team": "x"}):
        await say(mine, "hi")
        await answered(mine)
        assert [(await session.snapshot()).seq for session in (by_hand, other)] == [2, 2]
        await other.set_metadata(team="x")
        assert texts(await answered(other)) == ["hi", "re: hi"]


@pytest.mark.embedded
async def test_the_oldest_sessions_go_first_and_stats_count_them(target, bus):
    tool = Counted(Gate())
    for n in range(5):
        await say(bus.session(str(n)), "use t")
    async with working(target, Model({"t": tool}), concurrency=2) as worker:
        await eventually(lambda: len(tool.inputs) == 2)
        assert (worker.stats().running, worker.stats().waiting) == (2, 3)
        assert {info.id for info in await bus.sessions(status="running")} == {"0", "1"}
        tool.gate.open()
        for n in range(5):
            await answered(bus.session(str(n)))
        await eventually(lambda: (worker.stats().running, worker.stats().waiting) == (0, 0))


async def test_an_interrupt_stops_the_run_and_goes_first(target, session):
    tool = Counted(Gate())
    async with working(target, Model({"t": tool})):
        await say(session, "use t")
        await tool.gate.reached.wait()
        await say(session, "later")
        await say(session, "now", "interrupt")
        state = await answered(session)
    assert texts(state) == ["use t", "t()", "interrupted", "now", "re: now", "later", "re: later"]
    assert (await run_endings(session))[0] == ("use t", "cancelled")


async def test_a_run_that_waits_holds_nothing_and_any_worker_resumes_it(target, bus, session):
    a, b = Counted(), Counted()
    model = Model({"a": a, "b": b}, outside=["c"])
    await session.set_permissions(mode="ask")
    async with working(target, model, retries=0) as worker:
        await say(session, "use a b c")
        await say(session, "next")
        keys = await parked(session)
        await eventually(lambda: not worker.stats().sessions_in_memory or isinstance(target, Store))
        await eventually(lambda: _is_free(bus))
    await session.approve(keys[0], input={"n": 2})
    async with working(target, model, retries=0):
        await reached(session, lambda s: statuses(s)["a"] == "success" and s.turn_id is None)
        await session.deny(keys[1])
        await session.approve(keys[2])
        await reached(session, lambda s: statuses(s)["c"] == "submitted" and s.turn_id is None)
        await session.finish_tool(keys[2], "picked")
        state = await answered(session)
    assert texts(state)[2:] == ["ok", "denied", "picked", "re: use a b c", "next", "re: next"]
    assert (a.inputs, b.inputs) == ([{"n": 2}], [])


async def _is_free(bus):
    return not await bus.store.leased(["s"])


@pytest.mark.embedded
async def test_code_after_the_loop_runs_only_once_there_is_an_answer(target, session):
    async def agent(turn):
        await Model({"t": Counted()})(turn)
        after.append(texts(await turn.snapshot())[-1])

    after = []
    await session.set_permissions(mode="ask")
    async with working(target, agent):
        await say(session, "use t")
        await session.approve(*await parked(session))
        await answered(session)
    assert after == ["re: use t"]


@pytest.mark.parametrize("how", ["cancel", "old turn id", "message id", "rewind"])
async def test_a_stop_between_turns_stays(target, session, how):
    tool = Counted()
    await session.set_permissions(mode="ask")
    async with working(target, Model({"t": tool})):
        await say(session, "use t")
        (key,) = await parked(session)
        (started,) = await events(session, "turn_started")
        assert not await session.cancel("another turn")
        if how == "rewind":
            await session.rewind(key.partition(":")[0])
        else:
            id = {"old turn id": started.turn_id, "message id": "use t"}.get(how)
            assert await session.cancel(id)
        await session.approve(key)
        assert (await session.snapshot()).status == "idle"
        await say(session, "hi")
        assert texts(await answered(session)) == ["use t", "t()", "not_run", "hi", "re: hi"]
    assert not tool.inputs


async def test_closing_lets_the_step_finish_and_another_worker_goes_on(target, session):
    async def first():
        async with working(target, old, drain=30):
            await say(session, "use t")
            await tool.gate.reached.wait()
            closing.set()

    tool, closing = Counted(Gate()), anyio.Event()
    old, new = Model({"t": tool}), Model({"t": tool})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first)
        await closing.wait()
        async with working(target, new):
            tool.gate.open()
            state = await answered(session)
    assert texts(state) == ["use t", "t()", "ok", "re: use t"]
    assert (len(old.windows), len(new.windows), len(tool.inputs)) == (1, 1, 1)


@pytest.mark.parametrize("is_safe", [False, True])
async def test_a_tool_that_outlasts_the_drain_runs_again_only_if_that_is_safe(
    target, session, is_safe
):
    tool = Counted(Gate())
    model = Model({"t": tool}, retry_safe=["t"] * is_safe)
    async with working(target, model, retries=0):
        await say(session, "use t")
        await tool.gate.reached.wait()
    tool.gate.open()
    async with working(target, model, retries=0):
        state = await answered(session)
    assert (texts(state)[2], len(tool.inputs)) == (("ok", 2) if is_safe else ("interrupted", 1))


@pytest.mark.embedded
async def test_stop_closes_even_a_call_that_is_safe_to_retry(target, session):
    tool = Counted(Gate())
    async with working(target, Model({"t": tool}, retry_safe=["t"])):
        await say(session, "use t")
        await tool.gate.reached.wait()
        await session.cancel()
        assert texts(await answered(session)) == ["use t", "t()", "interrupted"]


@pytest.mark.embedded
@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(1), StepLimitError("many")])
async def test_a_run_that_keeps_failing_ends_in_error_and_the_next_goes_on(
    target, session, failures, error
):
    async def agent(turn):
        state = await turn.snapshot()
        if state.run_id == "bad":
            raise error
        await Model()(turn)

    async with working(target, agent, failures, retries=2):
        await say(session, "bad")
        state = await reached(session, lambda s: s.status == "error")
        assert type(error).__name__ in state.error and state.run_id is None
        assert await endings(session) == ["error"] * (1 if type(error) is StepLimitError else 3)
        await say(session, "good")
        assert texts(await answered(session))[-1] == "re: good"
    assert len(failures) == len(await endings(session)) - 1


@pytest.mark.embedded
async def test_progress_never_counts_against_the_limit(target, session, failures):
    async def agent(turn):
        async for _ in turn.steps({"t": tool}):
            async with turn.reply() as reply:
                await (reply.tool_call("t") if len(tool.inputs) < 6 else reply.text("done"))
            raise ConnectionError

    tool = Counted()
    async with working(target, agent, failures, retries=1):
        await say(session, "go")
        state = await answered(session)
    assert (texts(state)[-1], state.status, len(failures)) == ("done", "idle", 7)


@pytest.mark.embedded
async def test_an_agent_that_ignores_an_approval_is_not_called_for_ever(target, session):
    async def agent(turn):
        if not (await turn.snapshot()).open_calls:
            await Model({"a": Counted(), "b": Counted()})(turn)

    await session.set_permissions(mode="ask")
    async with working(target, agent):
        await say(session, "use a b")
        first, second = await parked(session)
        await session.approve(first)
        with anyio.fail_after(30):
            while len(await endings(session)) < 2:
                await anyio.sleep(0.01)
        assert (await session.snapshot()).run_id is not None
        await session.approve(second)
        await answered(session)
    assert await endings(session) == ["completed"] * 3


@pytest.mark.embedded
@pytest.mark.parametrize("how", ["reset", "rewind", "delete"])
async def test_a_run_that_is_swept_away_holds_up_no_later_one(target, session, how):
    tool = Counted(Gate())
    async with working(target, Model({"t": tool})):
        await say(session, "use t")
        await tool.gate.reached.wait()
        await (session.rewind("use t") if how == "rewind" else getattr(session, how)())
        await say(session, "hi")
        assert texts(await answered(session))[-1] == "re: hi"
    assert len(await run_endings(session)) == 1 + (how != "delete")


@pytest.mark.embedded
async def test_an_outside_call_lasts_as_long_as_its_run(target, session):
    async with working(target, Model(outside=["t"])):
        await say(session, "use t")
        (key,) = await parked(session)
        await session.add_message(Message.user("also"))
        await session.finish_tool(key, "picked")
        assert texts(await answered(session))[2:] == ["also", "picked", "re: also"]
        await session.send(Message.user("use t"))
        await parked(session)
        await say(session, "no", "interrupt")
        state = await answered(session)
    assert (texts(state)[-3:], state.status) == (["interrupted", "no", "re: no"], "idle")


@pytest.mark.embedded
async def test_a_call_that_was_cut_off_is_never_said_not_to_have_run(target, session):
    tool = Counted(Gate())
    async with working(target, Model({"t": tool}, retry_safe=["t"])):
        await say(session, "use t")
        await tool.gate.reached.wait()
    await say(session, "no", "interrupt")
    async with working(target, Model()):
        assert texts(await answered(session))[2:] == ["interrupted", "no", "re: no"]


@pytest.mark.embedded
async def test_the_app_s_own_failing_turns_use_up_no_retries(target, session):
    model = Model({"t": Counted()})
    await session.set_permissions(mode="ask")
    async with working(target, model):
        await say(session, "use t")
        (key,) = await parked(session)
    with pytest.raises(KeyError):
        async with session.turn():
            raise KeyError
    await session.approve(key)
    async with working(target, model, retries=0):
        assert texts(await answered(session))[-1] == "re: use t"


async def test_a_log_that_is_restored_in_parts_is_taken_up_only_at_its_end(target, bus, session):
    async with StateBus() as source:
        for text in ("a", "b"):
            await say(source.session("s"), text)
        first, second = await source.session("s").history()
    await session.restore([first], partial=True)
    async with working(target, Model()):
        await say(bus.session("later"), "hi")
        await answered(bus.session("later"))
        assert (await session.snapshot()).seq == 1
        await session.restore([second])
        assert texts(await answered(session)) == ["a", "re: a", "b", "re: b"]


async def test_a_replayed_log_runs_only_what_was_unfinished_at_its_end(loop_name, tmp_path):
    tool = Counted()
    async with working(None, Model({"t": tool})) as bus:
        await say(bus.session("s"), "use t")
        await answered(bus.session("s"))
        await say(bus.session("s"), "next")
        log = await bus.session("s").history(
            limit=(await events(bus.session("s"), "message_queued"))[1].seq
        )
    (tmp_path / "log.jsonl").write_text("".join(f"{dump_json(e.to_dict())}\n" for e in log))
    async with working(None, Model({"t": tool})) as bus:
        await import_file(bus, tmp_path / "log.jsonl", delay=0.02)
        assert texts(await answered(bus.session("s")))[-2:] == ["next", "re: next"]
    assert len(tool.inputs) == 1


async def test_a_worker_runs_on_a_store_written_for_release_1(loop_name):
    async with working(Tapped(), Model()) as bus:
        await say(bus.session("s"), "hi")
        assert texts(await answered(bus.session("s"))) == ["hi", "re: hi"]


async def test_later_plugins_hear_a_run_that_was_waiting_at_the_start(loop_name, tmp_path):
    class Slow(Plugin):
        async def start(self):
            await anyio.sleep(0.1)

        @on()
        def hear(self, event):
            heard.append(event.type)

    heard = []
    async with StateBus(tmp_path / "db") as bus:
        await say(bus.session("s"), "hi")
    async with StateBus(tmp_path / "db", plugins=[Worker(Model()), Slow()]) as bus:
        await answered(bus.session("s"))
    assert heard[:3] == ["turn_started", "run_started", "message_added"]


async def test_a_long_run_opens_the_same_from_its_checkpoint(durable):
    async with working(durable, Model({"t": Counted()})) as bus:
        session = bus.session("s")
        for n in range(3):
            await say(session, f"use t{' t' * n}")
            await session.update(lambda s: [s.set_variable("k", k) for k in range(600)])
        await answered(session)
        await eventually(lambda: bus.store.read_checkpoint("s"))
        state = await session.snapshot()
    assert await reopened(durable) == state


def test_bad_options_fail_at_once():
    for name, value in {
        "agent": len,
        "concurrency": 0,
        "where": {"a": []},
        "drain": -1,
        "retries": -1,
        "backoff": "1",
    }.items():
        with pytest.raises(InvalidValueError, match=name):
            Worker(**{"agent": Model(), name: value})
