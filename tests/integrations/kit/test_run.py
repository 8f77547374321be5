"""A turn that callbacks open and close, with its replies and tools."""

import threading

import anyio
import pytest

from statebus import (
    Message,
    Plugin,
    Rule,
    StateBus,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
    Usage,
    blocking,
    guard,
)
from statebus._engine.hosting import holder
from statebus.errors import (
    InvalidValueError,
    MisuseError,
    ReentrantError,
    RefusedError,
    SessionBusyError,
    TurnLostError,
)
from statebus.events import ToolExecuted, TurnEnded
from statebus.integrations.kit import abandon_call, connect, find_call, put_message
from statebus.plugins import Worker

pytestmark = pytest.mark.anyio
PAY = ToolUseBlock("pay", {"amount": 5}, id="c1")


async def until(session, test):
    with anyio.fail_after(30):
        async with session.watch(lambda state: state) as states:
            async for state in states:
                if test(state):
                    return state
    pytest.fail("the bus has closed")


async def outcomes(session):
    return [(e.outcome, e.error) for e in await session.history() if isinstance(e, TurnEnded)]


def said(state):
    return [(message.text, message.interrupted) for message in state.messages]


async def in_thread(fn):
    return await anyio.to_thread.run_sync(fn)


async def test_one_thread_opens_a_turn_and_another_closes_it(link, bus):
    run, session = link.run("a"), bus.session("a")
    state = await in_thread(lambda: run.open().result())
    assert state.turn_id == (await session.snapshot()).turn_id is not None
    run.update(lambda state: put_message(state, Message.user("Hi")))
    await run.close(ValueError("no good"))
    await run.close()
    assert await outcomes(session) == [("error", "ValueError: no good")]
    assert said(await session.snapshot()) == [("Hi", False)]
    with pytest.raises(TurnLostError, match="start another"):
        await run.update(lambda state: None)
    with pytest.raises(MisuseError, match="opens once"):
        run.open()


async def test_runs_take_turns_and_one_that_waits_can_be_given_up(link, bus):
    first, second, third = link.run("a"), link.run("a"), link.run("a")
    await first.open()
    given_up, opened = second.open(), third.open()
    with pytest.raises(SessionBusyError):
        async with link.run("a", if_busy="reject"):
            pytest.fail("the session is busy")
    await second.close()
    with pytest.raises(TurnLostError):
        await given_up
    assert not opened.done()
    first.update(lambda state: state.set_variable("by", "first"))
    first.close()
    assert (await opened).variables["by"] == "first"
    await third.close()
    assert await outcomes(bus.session("a")) == [("completed", None)] * 2


async def test_stop_calls_back_and_the_run_can_still_store_its_work(link, bus):
    stops, session = [], bus.session("a")
    async with link.run("a", on_stop=lambda: stops.append(threading.current_thread())) as run:
        run.reply().text("So far")
        await until(session, lambda state: state.draft and state.draft.text)
        await session.cancel()
        with anyio.fail_after(30):
            while not stops:
                await anyio.sleep(0.01)
        assert run.stopped
        await run.update(lambda state: state.set_record("last", b"words"))
    assert len(stops) == 1
    assert await outcomes(session) == [("cancelled", None)]
    assert said(await session.snapshot()) == [("So far", True)]
    assert await session.read_records(["last"]) == {"last": b"words"}


@pytest.mark.embedded
@pytest.mark.parametrize("how", ["cancel", "reset", "delete"])
async def test_a_stopped_run_that_is_never_closed_lets_the_session_go(link, bus, how, monkeypatch):
    monkeypatch.setattr(holder, "GRACE", 0.05)
    stopped, session = threading.Event(), bus.session("a")
    run = link.run("a", on_stop=stopped.set)
    await run.open()
    await getattr(session, how)()
    assert await in_thread(lambda: stopped.wait(30))
    with anyio.fail_after(10):
        async with session.turn() as turn:
            await turn.set_variable("next", True)
    with pytest.raises(TurnLostError):
        await run.update(lambda state: state.set_variable("late", True))
    await run.close()


@pytest.mark.embedded
async def test_calls_that_outlast_a_stopped_run_all_lose_the_turn(link, bus, monkeypatch):
    monkeypatch.setattr(holder, "GRACE", 0.05)
    run = link.run("a")
    await run.open()
    under_way = run.call(lambda turn: anyio.sleep_forever())
    queued = run.update(lambda state: state.set_variable("late", True))
    await bus.session("a").cancel()
    for call in (under_way, queued):
        with pytest.raises(TurnLostError):
            await call
    await run.close()


@pytest.mark.embedded
async def test_a_tool_whose_start_outlasts_a_stopped_run_gets_an_answer(link, bus, monkeypatch):
    async def stall(*_):
        await anyio.sleep_forever()

    monkeypatch.setattr(holder, "GRACE", 0.05)
    run = link.run("a")
    await run.open()
    monkeypatch.setattr(run._holder.turn._writer, "store", stall)
    started = run.start_tool("c1")
    await bus.session("a").cancel()
    with anyio.fail_after(10):
        while not started.done():
            await anyio.sleep(0.01)
    with pytest.raises(TurnLostError):
        await started
    await run.close()


async def test_a_reply_ends_with_the_given_message_and_a_record_in_one_commit(link, bus):
    session = bus.session("a")
    async with link.run("a") as run:
        reply = run.reply(provider="acme", model="m1")
        reply.thinking("Hm")
        reply.text("One ")
        reply.start_call("pay", "c1", part=0)
        reply.arguments('{"amo', part=0)
        draft = (await until(session, lambda s: s.draft and s.draft.tool_calls)).draft
        whole = Message.assistant(
            [ThinkingBlock("Hm", "sig"), "One moment.", PAY], usage=Usage(3, 2)
        )
        before = await link.call(appends)
        stored = await reply.end(whole, then=lambda state, m: state.set_record("m", b"x", [m.id]))
        assert await link.call(appends) - before <= 2  # The last piece may have been waiting.
    state = await session.snapshot()
    assert list(state.messages) == [stored]
    assert (stored.id, stored.content, state.usage) == (reply.id, whole.content, Usage(3, 2))
    assert (stored.source.provider, stored.source.model) == ("acme", "m1")
    assert stored.tool_calls[0].key == draft.tool_calls[0].key
    assert state.record_seq("m") == state.seq - 1


async def appends(bus):
    return bus.stats().appends


async def test_replies_that_overlap_lose_no_text(link, bus):
    session = bus.session("a")
    async with link.run("a") as run:
        replies = {name: run.reply() for name in "abcd"}
        for name, reply in replies.items():
            reply.text(f"{name}1 ")
        await replies["c"].end(Message.assistant("c1 c2", usage=Usage(1, 1)))
        assert (await session.snapshot()).draft.text == "a1 "
        await replies["a"].end(Message.assistant("a1 a2"))
        replies["b"].text("b2")
        await until(session, lambda state: state.draft and state.draft.text == "b1 b2")
    state = await session.snapshot()
    assert said(state) == [("c1 c2", False), ("a1 a2", False), ("b1 b2", True), ("d1 ", True)]
    assert state.usage == Usage(1, 1)


@pytest.mark.embedded
async def test_a_bad_piece_or_an_empty_reply_fails_nothing(link, bus, caplog):
    async with link.run("a") as run:
        reply, held = run.reply(), run.reply()
        reply.arguments("of no call")
        reply.text(None)
        assert await held.end(Message.assistant([], usage=Usage(1, 0))) is None
        assert (await reply.end(Message.assistant("Fine"))).text == "Fine"
        assert await run.reply().end(Message.assistant("", usage=Usage(2, 0))) is None
    state = await bus.session("a").snapshot()
    assert (said(state), state.usage) == ([("Fine", False)], Usage(3, 0))
    assert caplog.text.count("is not shown as it streams") == 1


class Strict(Plugin):
    @guard
    def check(self, session_id, message):
        if "forbidden" in message.text:
            raise RefusedError("not here")
        if "secret" in message.text:
            return message.replace(content=message.text.replace("secret", "***"))
        return None


def test_guards_see_streamed_and_held_replies():
    with blocking.StateBus(plugins=[Strict()]) as bus, connect(bus).run("a") as run:
        kept, replies = [], [run.reply() for _ in range(4)]
        for reply in replies[3], replies[0]:
            with pytest.raises(RefusedError):
                reply.end(Message.assistant("forbidden"), then=lambda *a: kept.append(a)).result()
        for reply in replies[2], replies[1]:
            assert reply.end(Message.assistant("a secret")).result().text == "a ***"
        assert (kept, said(bus.session("a").snapshot())) == ([], [("a ***", False)] * 2)


async def test_a_tool_that_another_runs_shows_each_step_and_may_answer_again(link, bus):
    session = bus.session("a")

    async def call():
        state = await session.snapshot()
        return state.status, find_call(state, "c1").status

    async with link.run("a") as run:
        await run.reply().end(Message.assistant(PAY))
        assert await run.start_tool("unknown") is await run.finish_tool("unknown", 1) is None
        await run.start_tool("c1")
        assert await call() == ("running", "running")
        key = (await run.ask_tool("c1")).call.key
    assert await call() == ("waiting", "asking")
    await session.approve(key, input={"amount": 4})
    async with link.run("a") as run:
        assert (await run.ask_tool("c1")).status == "allowed"
        assert (await run.start_tool("c1")).call.input == {"amount": 4}
        first = await run.finish_tool("c1", "no funds", is_error=True)
        second = await run.finish_tool("c1", {"paid": 4})
    state = await session.snapshot()
    assert (first.id, len(state.messages)) == (second.id, 2)
    assert (state.tool_calls[key].outcome, state.tool_calls[key].result.text) == (
        "success",
        '{"paid":4}',
    )
    assert sum(isinstance(event, ToolExecuted) for event in await session.history()) == 1


@pytest.mark.parametrize("answer", ["approve", "deny", "cancel"])
async def test_a_rule_makes_a_start_wait_while_other_calls_go_on(link, bus, answer):
    session = bus.session("a")
    await session.set_permissions([Rule("ask", "pay"), Rule("deny", "drop")])
    async with link.run("a") as run:
        await run.reply().end(Message.assistant([PAY, ToolUseBlock("drop", id="c2")]))
        started, answered = run.start_tool("c1"), run.wait_tools(["c1"])
        assert (await run.start_tool("c2", approved=True)).outcome == "denied"
        assert not started.done() and not answered.done()
        key = find_call(await session.snapshot(), "c1").call.key
        await (session.cancel() if answer == "cancel" else getattr(session, answer)(key))
        expected = {"approve": "running", "deny": "finished", "cancel": "asking"}[answer]
        assert (await started).status == expected
        assert ((await answered)[0].status == "asking") == (answer == "cancel")


@pytest.mark.embedded
async def test_rules_can_be_checked_before_a_start(link, bus):
    session = bus.session("a")
    await session.set_permissions([Rule("ask", "pay"), Rule("deny", "drop")])
    async with link.run("a") as run:
        others = [ToolUseBlock(name, id=name) for name in ("drop", "look")]
        await run.reply().end(Message.assistant([PAY, *others]))
        checks = [run.check_tool(id) for id in ("c1", "drop", "look")]
        state = await until(session, lambda state: state.status == "waiting")
        await session.approve(find_call(state, "c1").call.key)
        assert [(await check).status for check in checks] == ["allowed", "finished", "pending"]


@pytest.mark.embedded
async def test_put_message_finds_a_place_for_what_the_rules_refuse(bus):
    session = bus.session("a")

    async def shown(message):
        return await session.update(lambda state: put_message(state, message))

    question = await shown(Message.user("Hi", id="q"))
    assert await shown(Message.user("Hi", id="q")) == question
    assert (await shown(Message.user("Hello", id="q"))).timestamp == question.timestamp
    orphan = await shown(Message.tool_result("none", "Lost"))
    assert orphan.content == (TextBlock("Lost"),)
    await shown(Message.assistant("Wait", id="r", usage=Usage(5, 5)))
    key = (await shown(Message.assistant(PAY, id="r", usage=Usage(5, 5)))).tool_calls[0].key
    await session.deny(key)
    await shown(Message.tool_result("c1", "The user said no."))
    await session.erase("q")
    assert (await shown(Message.user("Hello", id="q"))).erased
    state = await session.snapshot()
    assert [m.text for m in state.messages] == ["", "Lost", "", ""]
    record = state.tool_calls[key]
    assert (record.outcome, record.result.text) == ("denied", "The user said no.")
    assert state.usage == Usage(5, 5)


async def test_a_run_joins_the_turn_that_it_is_in_even_from_another_bus(link, bus):
    session = bus.session("a")
    async with session.turn() as turn:
        async with link.run("a") as run:
            assert run.joined
            assert not link.run("b").joined
            with pytest.raises(ReentrantError, match="session of its own"):
                link.run("a")
            await run.reply().end(Message.assistant("Inside"))

        def from_a_thread():
            with link.run("a") as run:
                run.reply().end(Message.assistant("Thread")).result()

        await in_thread(from_a_thread)
        assert (await session.snapshot()).turn_id == turn.id
    assert not link.run("a").joined
    assert said(await session.snapshot()) == [("Inside", False), ("Thread", False)]
    assert await outcomes(session) == [("completed", None)]


def test_a_run_joins_a_blocking_turn_but_not_that_of_another_store(tmp_path):
    link, other = connect(tmp_path / "a.db"), connect(tmp_path / "b.db")
    with blocking.StateBus(tmp_path / "a.db") as bus, bus.session("a").turn():
        with link.run("a") as run:
            assert run.joined
        assert not other.run("a").joined


@pytest.mark.parametrize("is_quick", [False, True])
async def test_a_worker_goes_on_with_a_joined_run_that_asked(durable, is_quick):
    async def agent(turn):
        async with connect(durable).run(turn.session.id) as run:
            if find_call(await run.call(lambda turn: turn.snapshot()), "c1") is None:
                await run.reply().end(Message.assistant(PAY))
                asked = await run.ask_tool("c1")
                if is_quick:
                    await turn.session.approve(asked.call.key)
            else:
                await run.start_tool("c1")
                await run.finish_tool("c1", "Paid")
                await run.reply().end(Message.assistant("Done"))

    async with StateBus(durable, plugins=[Worker(agent)]) as bus:
        session = bus.session("a")
        await session.send(Message.user("Pay"))
        if not is_quick:
            state = await until(session, lambda s: s.status == "waiting" and s.turn_id is None)
            await session.approve(state.open_calls[0].call.key)
        with anyio.fail_after(30):
            assert (await session.answered()).messages[-1].text == "Done"


@pytest.mark.embedded
async def test_a_cancelled_caller_ends_its_turn_and_keeps_the_text(link, bus):
    with anyio.CancelScope() as scope:
        async with link.run("a") as run:
            run.reply().text("So far")
            scope.cancel()
            await anyio.sleep_forever()
    assert await outcomes(bus.session("a")) == [("interrupted", None)]
    assert said(await bus.session("a").snapshot()) == [("So far", True)]


async def test_a_call_that_uses_its_own_run_is_refused_rather_than_left_to_wait(link):
    async with link.run("a") as run:

        async def nested(turn):
            await run.update(lambda state: put_message(state, Message.user("Hi")))

        with pytest.raises(ReentrantError, match="use its turn"):
            await run.call(nested)
        assert await run.update(lambda state: len(state.messages)) == 0


async def test_an_error_in_then_keeps_the_pieces_of_any_reply(link, bus):
    def fail(state, stored):
        state.set_record("half", b"done")
        raise KeyError("mine")

    async with link.run("a") as run:
        streaming, waiting = run.reply(), run.reply()
        for piece in "one", " two":
            streaming.text(piece)
            waiting.text(piece.upper())
        for reply in waiting, streaming:
            with pytest.raises(KeyError, match="mine"):
                await reply.end(Message.assistant("Whole"), then=fail)
    state = await bus.session("a").snapshot()
    assert said(state) == [("ONE TWO", True), ("one two", True)]
    assert not state.record_keys("")


async def test_a_reply_ends_with_an_assistant_message(link):
    async with link.run("a") as run:
        with pytest.raises(InvalidValueError, match="not a user one"):
            run.reply().end(Message.user("Hi"))


async def test_an_ask_rule_holds_back_an_outside_call(link, bus):
    await bus.session("a").set_permissions(mode="ask")
    async with link.run("a") as run:
        run.update(lambda state: put_message(state, Message.assistant([PAY])))
        record = await run.ask_tool("c1", outside=True)
        assert record.status == "asking"
        await bus.session("a").approve(record.call)
        assert (await run.ask_tool("c1", outside=True)).status == "submitted"


@pytest.mark.embedded
async def test_calls_that_share_an_id_are_each_judged_and_answered(link, bus):
    await bus.session("a").set_permissions([Rule("deny", "pay", {"amount": "9"})])
    async with link.run("a") as run:
        others = [PAY.replace(input={"amount": amount}) for amount in (9, 1)]
        reply = await run.reply().end(Message.assistant([PAY, *others]))
        assert (await run.start_tool("c1", input={"amount": 9})).outcome == "denied"
        await run.finish_tool("c1", "Paid 5")
        for _ in range(2):
            await run.update(lambda state: abandon_call(state, reply.tool_calls[2]))
    records = (await bus.session("a").snapshot()).tool_calls.values()
    assert [record.outcome for record in records] == ["success", "denied", "not_run"]


@pytest.mark.embedded
async def test_a_changed_call_is_shown_only_if_its_own_approval_is_needed(link, bus):
    session = bus.session("a")
    await session.set_permissions([Rule("ask", "pay"), Rule("ask", "drop")])
    async with link.run("a") as run:
        await run.reply().end(Message.assistant(PAY))
        started = run.start_tool("c1", input={"amount": 5, "key": "secret"})
        await session.approve(
            *(await until(session, lambda s: s.status == "waiting")).pending_calls
        )
        assert ((await started).status, (await started).call.input) == ("running", PAY.input)
        with pytest.raises(RefusedError, match="has started"):
            await run.start_tool("c1", name="drop")
