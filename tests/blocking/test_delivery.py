import queue
import threading

import pytest

from statebus.blocking import StateBus
from statebus.errors import FeedbackLoopError, InvalidValueError, ReentrantError, SessionDeleted
from statebus.events import VariableChanged

pytestmark = pytest.mark.embedded


class Ui:
    """A toolkit's main loop, run by the test's own thread."""

    def __init__(self):
        self.callbacks = queue.Queue()
        self.post = self.callbacks.put

    def run_until(self, test):
        while not test():
            self.callbacks.get(timeout=30)()


def count_to(bus, count):
    bus.session("a").update(lambda state: [state.set_variable("n", n) for n in range(count)])


def test_a_handler_may_use_the_bus(bus):
    seen = []

    def answer(event):
        seen.append(event.key)
        if event.key == "question":
            with bus.session("a").turn() as turn:
                turn.set_variable("answer", turn.snapshot().variables["question"])
            with pytest.raises(ReentrantError):
                bus.drain()

    with bus.subscribe(answer, VariableChanged, session_id="a"):
        bus.session("b").set_variable("elsewhere", 1)
        bus.session("a").set_variable("question", 1)
        bus.drain()
    bus.session("a").set_variable("unheard", 1)
    bus.drain()
    assert seen == ["question", "answer"]


def test_closing_waits_for_handlers_and_spawned_work_which_can_still_write(target):
    with StateBus(target) as bus:
        bus.subscribe(lambda event: bus.session("echo").set_variable("n", 1), session_id="a")
        bus.spawn(bus.session("a").set_variable, "n", value=1)
    with StateBus(target) as bus:
        assert {info.id for info in bus.sessions()} == {"a", "echo"}


def test_a_handler_that_feeds_itself_is_stopped(failures):
    with StateBus(on_error=lambda error, _: failures.append(error)) as bus:
        bus.subscribe(lambda event: bus.session("a").set_variable("n", event.seq))
        count_to(bus, 1)
        bus.drain()
    assert isinstance(failures.pop(), FeedbackLoopError)


def test_a_stalled_ui_holds_a_bounded_queue_and_then_gets_everything_on_its_thread(bus):
    ui, seen = Ui(), []
    bus.subscribe(
        lambda event: seen.append((event.seq, threading.current_thread())), via=ui.post, buffer=16
    )
    count_to(bus, 1000)
    with pytest.raises(ReentrantError, match="queue is full"):
        bus.drain()
    [stats] = bus.stats().subscribers
    assert (stats.buffered <= 16, stats.lag, ui.callbacks.qsize()) == (True, 1000 - 16, 1)
    ui.run_until(lambda: len(seen) == 1000)
    assert seen == [(seq, threading.current_thread()) for seq in range(1, 1001)]


def test_closing_from_a_stalled_uis_thread_does_not_wait_for_it(bus):
    ui, seen = Ui(), []
    bus.subscribe(lambda event: seen.append(event.seq), via=ui.post, buffer=4)
    count_to(bus, 100)
    bus.close()
    ui.run_until(lambda: seen)
    assert seen == [1, 2, 3, 4]


@pytest.mark.parametrize("on_ui", [False, True])
def test_a_handler_that_raises_is_reported_and_stays(bus, failures, on_ui):
    ui, seen = Ui(), []
    bus.subscribe(lambda event: seen.append(1 / event.value), via=ui.post if on_ui else None)
    count_to(bus, 2)
    bus.drain()
    ui.run_until(lambda: seen)
    assert (type(failures.pop()), seen) == (ZeroDivisionError, [1])


def test_a_toolkit_that_blocks_or_is_not_ready_loses_nothing(bus, failures):
    ui, seen, ready, attempts = Ui(), [], threading.Event(), []

    def after(callback):
        attempts.append(callback)
        ready.wait(30)
        if len(attempts) == 1:
            raise RuntimeError("main thread is not in main loop")
        ui.post(callback)

    bus.subscribe(lambda event: seen.append(bus.session("a").snapshot().seq), via=after)
    count_to(bus, 3)
    bus.drain()
    ready.set()
    ui.run_until(lambda: len(seen) == 3)
    assert "main loop" in str(failures.pop())


def test_nothing_is_delivered_after_a_subscription_closes(bus):
    ui, seen = Ui(), []
    subscription = bus.subscribe(lambda e: (seen.append(e.seq), subscription.close()), via=ui.post)
    count_to(bus, 5)
    bus.drain()
    ui.run_until(lambda: seen)
    assert (seen, bus.stats().subscribers) == ([1], ())


def test_a_watch_pushes_another_buses_changes_until_the_session_is_deleted(target):
    ui, seen, errors = Ui(), [], queue.Queue()
    with StateBus(target, on_error=lambda e, _: errors.put(e)) as bus, StateBus(target) as other:
        bus.session("a").watch(lambda s: s.variables.get("n")).subscribe(seen.append, via=ui.post)
        count_to(other, 3)
        ui.run_until(lambda: len(seen) == 4)
        other.session("a").delete()
        assert isinstance(errors.get(timeout=30), SessionDeleted)
    assert seen == [None, 0, 1, 2]


def test_an_async_handler_is_refused(bus):
    async def handler(event):
        pass

    with pytest.raises(InvalidValueError, match="plain functions"):
        bus.subscribe(handler)
