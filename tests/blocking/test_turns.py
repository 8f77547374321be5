import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from statebus import Message
from statebus.errors import MisuseError, ReentrantError, SessionBusyError, TurnLostError
from statebus.formats import openai_chat

pytestmark = pytest.mark.embedded


def wait_for(session, test):
    with session.watch(test) as results:
        next(filter(None, results))


def elsewhere(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def test_an_agent_loop_with_parallel_tools_that_use_the_turn(bus):
    session, both = bus.session("a"), threading.Barrier(2, timeout=30)

    def double(n):
        both.wait()
        turn.set_variable(f"seen {n}", True)
        return str(2 * n)

    with session.turn() as turn:
        turn.add_message(Message.user("Go"))
        with turn.reply(model="m1") as reply:
            reply.text("Look")
            assert session.snapshot().draft.text == reply.current().text == "Look"
            reply.tool_call("double", {"n": 1})
            reply.tool_call("double", {"n": 2})
            reply.stop_reason = "tool_use"
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda call: turn.run_tool(call, double), reply.tool_calls))
    state = session.snapshot()
    assert [result.content for result in results] == ["2", "4"]
    assert (state.messages[1], reply.message.stop_reason) == (reply.message, "tool_use")
    assert (len(state.variables), state.status, turn.cancelled) == (2, "idle", False)
    with pytest.raises(TurnLostError):
        turn.set_variable("late", 1)


@pytest.mark.parametrize("next_call", ["text", "write", "transaction", "leave the reply"])
def test_a_cancel_ends_the_turn_at_once_and_its_body_at_the_next_call(bus, next_call):
    session = bus.session("a")
    with session.turn() as turn:
        with turn.reply() as reply:
            reply.text("Half")
            assert elsewhere(session.cancel)
            wait_for(session, lambda state: state.status == "idle")
            try:
                if next_call == "text":
                    reply.text(" more")
                elif next_call == "write":
                    turn.set_variable("n", 1)
                elif next_call == "transaction":
                    turn.transaction().__enter__()
            except Exception as error:
                pytest.fail(f"a retry loop would have caught {error!r}")
            assert next_call == "leave the reply"
        pytest.fail("the body went on")
    [message] = session.snapshot().messages
    assert (turn.cancelled, message.text, message.interrupted) == (True, "Half", True)


def test_a_cancel_that_races_the_stream_always_ends_the_block_normally(bus):
    session = bus.session("a")
    for n in range(30):
        with session.turn() as turn:
            canceller = threading.Timer(n / 5000, session.cancel)
            canceller.start()
            while True:
                with turn.reply() as reply:
                    reply.text("a")
                with turn.transaction() as state:
                    state.set_variable("n", n)
        canceller.join()
        assert (turn.cancelled, session.history()[-1].outcome) == (True, "cancelled")


def test_a_cancel_passes_through_a_turn_of_another_session(bus):
    with bus.session("outer").turn() as outer:
        with bus.session("inner").turn() as inner:
            bus.session("outer").cancel()
            outer.set_variable("n", 1)
        pytest.fail("the inner turn took the outer one's cancel")
    assert (outer.cancelled, inner.cancelled) == (True, False)


@pytest.mark.parametrize("answer", ["approve", "cancel"])
def test_a_tool_waits_for_an_answer_from_another_thread(bus, answer):
    session, ran = bus.session("a"), []

    def person():
        wait_for(session, lambda state: state.status == "waiting")
        return session.approve(reply.tool_calls[0]) if answer == "approve" else session.cancel()

    session.set_permissions(mode="ask")
    with session.turn() as turn:
        with turn.reply() as reply:
            reply.tool_call("pay")
        bus.spawn(person)
        turn.run_tool(reply.tool_calls[0], lambda: ran.append(True))
    assert (bool(ran), turn.cancelled) == (answer == "approve", answer == "cancel")


@pytest.mark.parametrize(
    ("error", "outcome"), [(KeyError, "error"), (KeyboardInterrupt, "interrupted")]
)
def test_an_exception_comes_out_as_itself_and_keeps_the_text(bus, error, outcome):
    session = bus.session("a")
    with pytest.raises(error), session.turn() as turn, turn.reply() as reply:
        reply.text("Half")
        raise error
    assert (reply.message.interrupted, session.history()[-1].outcome) == (True, outcome)


def test_a_second_turn_raises_rather_than_wait_on_its_own_thread(bus):
    session = bus.session("a")
    with session.turn():
        with pytest.raises(ReentrantError):
            session.turn().__enter__()
        with pytest.raises(SessionBusyError):
            session.turn("reject").__enter__()
    with session.turn() as turn:
        assert session.snapshot().turn_id == turn.id


def test_closing_the_bus_interrupts_a_turn_and_says_so(bus):
    ended = []
    bus.subscribe(ended.append)
    with (
        pytest.raises(MisuseError, match="closed during the turn"),
        bus.session("a").turn() as turn,
        turn.reply() as reply,
    ):
        reply.text("Half")
        elsewhere(bus.close)
        reply.text(" more")
    assert (reply.message.text, ended[-1].outcome) == ("Half", "interrupted")


def test_a_providers_stream_can_be_recorded(bus):
    chunks = [{"choices": [{"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}]}]
    with bus.session("a").turn() as turn:
        assert turn.pass_to(openai_chat.record, iter(chunks)).text == "Hi"
