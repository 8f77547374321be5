import inspect
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import statebus
from statebus import Message, Usage, plugins
from statebus.blocking import StateBus, Worker, current_tool
from statebus.blocking._runs import WorkerOptions
from statebus.errors import (
    InvalidValueError,
    MisuseError,
    ReentrantError,
    SessionDeleted,
    StepLimitError,
)
from tests.blocking.test_turns import wait_for
from tests.runs.support import texts

pytestmark = pytest.mark.embedded


class Agent:
    """Calls the tool named in "use a", and answers "re: ". ``ends`` says how each turn was left."""

    def __init__(self, tools=None, before_end=lambda reply: None, **options):
        self.tools, self.before_end, self.options = tools, before_end, options
        self.ends = queue.Queue()

    def __call__(self, turn):
        end = "left early"
        try:
            for window in turn.steps(self.tools, **self.options):
                self.answer(turn, window)
            end = "answered"
        finally:
            self.ends.put(end)

    def answer(self, turn, window):
        said = [message for message in window if message.source.kind == "user"][-1].text
        with turn.reply() as reply:
            reply.usage(Usage(10, 1))
            if said.startswith("use ") and not window[-1].tool_results:
                reply.tool_call(said[4:])
            else:
                reply.text(f"re: {said}")
                self.before_end(reply)

    def next_end(self):
        return self.ends.get(timeout=30)


@pytest.fixture
def working(target, failures):
    def make(agent, store=target, **options):
        worker = Worker(agent, backoff=0.001, **options)
        return StateBus(store, plugins=[worker], on_error=lambda error, _: failures.append(error))

    return make


def endings(session, type):
    return [event.outcome for event in session.history() if event.type == type]


def test_steps_run_a_plain_loop_and_do_nothing_once_it_is_answered(bus):
    session, agent = bus.session("a"), Agent({"look": lambda: "seen"})
    session.add_message(Message.user("use look"))
    for _ in range(2):
        with session.turn() as turn:
            agent(turn)
            with pytest.raises(ReentrantError, match="wait on itself"):
                session.answered()
            with pytest.raises(InvalidValueError, match="no tool 'other'"):
                turn.steps(retry_safe=["other"])
    assert texts(session.answered()) == ["use look", "look()", "seen", "re: use look"]


def test_a_worker_answers_in_order_what_was_sent_before_it_started(working, tmp_path):
    with StateBus(tmp_path / "runs.db") as bus:
        assert all(bus.session("a").send(Message.user(text, id=text)) for text in "123")
        assert bus.session("a").withdraw("2")
    with working(Agent(), tmp_path / "runs.db") as bus:
        assert texts(bus.session("a").answered()) == ["1", "re: 1", "3", "re: 3"]


def test_a_run_that_waits_for_approval_leaves_its_thread_before_the_code_after_the_loop(working):
    agent = Agent({"pay": lambda amount: f"paid {amount}"})
    with working(agent) as bus:
        session = bus.session("a")
        session.set_permissions(mode="ask")
        session.send(Message.user("use pay"))
        assert agent.next_end() == "left early"
        wait_for(session, lambda state: state.turn_id is None)
        session.approve(session.snapshot().pending_calls[0], input={"amount": 5})
        assert texts(session.answered())[2:] == ["paid 5", "re: use pay"]
        assert agent.next_end() == "answered"


def test_stop_ends_a_run_while_its_thread_is_busy_and_the_next_message_is_answered(working):
    gate = threading.Event()
    agent = Agent(before_end=lambda reply: reply.current().text == "re: 1" and gate.wait(30))
    with working(agent) as bus:
        session = bus.session("a")
        session.send(Message.user("1"))
        session.send(Message.user("2"))
        wait_for(session, lambda state: state.draft and state.draft.text)
        assert session.cancel()
        state = session.answered()
        gate.set()
        assert sorted([agent.next_end(), agent.next_end()]) == ["answered", "left early"]
        assert [message.interrupted for message in state.messages] == [False, True, False, False]
        assert endings(session, "run_ended") == ["cancelled", "completed"]


@pytest.mark.parametrize(("drain", "result"), [(30, "done"), (0, "interrupted")])
def test_closing_lets_a_tool_finish_and_another_worker_goes_on(working, tmp_path, drain, result):
    started, gate = threading.Event(), threading.Event()
    agent = Agent({"slow": lambda: started.set() or (gate.wait(30) and "done")})
    with working(agent, tmp_path / "runs.db", drain=drain) as bus, ThreadPoolExecutor() as pool:
        bus.session("a").send(Message.user("use slow"))
        assert started.wait(30)
        closed = pool.submit(bus.close)
        while drain and not bus.plugins[0]._dispatcher._leaving.is_set():
            gate.wait(0.005)
        if not drain:
            closed.result()
        gate.set()
        closed.result()
    assert agent.next_end() == "left early"
    with working(agent, tmp_path / "runs.db") as bus:
        assert texts(bus.session("a").answered())[2:] == [result, "re: use slow"]
        assert endings(bus.session("a"), "turn_ended") == ["interrupted", "completed"]


def test_an_agents_error_is_itself_so_that_a_final_one_is_not_retried(working, failures):
    with working(Agent({"look": lambda: "seen"}, max_steps=1)) as bus:
        bus.session("a").send(Message.user("use look"))
        assert bus.session("a").answered().status == "error"
    assert [type(error) for error in failures] == [StepLimitError]
    failures.clear()


@pytest.mark.parametrize(
    ("agent", "why"),
    [
        (lambda turn: turn.session.answered(), "wait on itself"),
        (lambda turn: turn.session.turn().__enter__(), "already in a turn"),
        (lambda turn: anyio.sleep(0), "returned a coroutine"),
    ],
)
def test_an_agent_that_could_never_answer_fails(working, failures, agent, why):
    with working(agent, retries=0) as bus:
        bus.session("a").send(Message.user("Hi"))
        assert why in bus.session("a").answered().error
    failures.clear()


def test_a_plain_tool_reports_progress_and_has_a_sub_agent(working):
    def research():
        tool = current_tool()
        tool.progress("asking")
        wait_for(tool.session, lambda state: state.tool_progress == {tool.call.key: "asking"})
        tool.turn.set_variable("asked", True)
        child = tool.child_session()
        child.send(Message.user("why?"))
        return child.answered().messages[-1].text

    with working(Agent({"research": research}), concurrency=1) as bus:
        session = bus.session("a")
        session.send(Message.user("use research"))
        state = session.answered()
        assert (texts(state)[2], state.variables) == ("re: why?", {"asked": True})
        assert (state.usage.input_tokens, session.total_usage().input_tokens) == (20, 30)


def test_a_tool_cannot_revive_its_deleted_child(bus):
    def late():
        child = current_tool().child_session()
        with ThreadPoolExecutor() as pool:
            pool.submit(child.delete).result()
        with pytest.raises(SessionDeleted):
            child.send(Message.user("Hi"))
        return "refused"

    with bus.session("a").turn() as turn:
        turn.add_message(Message.user("use late"))
        Agent({"late": late})(turn)
    assert texts(bus.session("a").snapshot())[2] == "refused"


def test_a_worker_takes_the_same_options_and_refuses_the_wrong_agent_or_bus():
    async def open_async_bus(turn=None):
        async with statebus.StateBus(plugins=[Worker(print)]):
            pass

    options = inspect.signature(plugins.Worker).parameters
    assert {"agent", *WorkerOptions.__annotations__} == set(options)
    with pytest.raises(InvalidValueError, match="plain functions"):
        Worker(open_async_bus)
    with pytest.raises(MisuseError, match="on an async bus"):
        anyio.run(open_async_bus)
