import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import statebus
from statebus import Message, Snapshot, blocking
from statebus.blocking import StateBus
from statebus.blocking._bus import Options, SubscribeOptions
from statebus.blocking._runs import WorkerOptions
from statebus.errors import (
    InvalidValueError,
    MisuseError,
    ReentrantError,
    SessionDeleted,
    StoreError,
)
from statebus.plugins import TokenCounter, Worker

pytestmark = pytest.mark.embedded


@pytest.mark.parametrize("name", ["StateBus", "Session", "Turn", "Reply", "Subscriber"])
def test_every_public_name_has_a_blocking_twin(name):
    public = {member for member in dir(getattr(statebus, name)) if not member.startswith("_")}
    assert public - set(dir(getattr(blocking, name))) == set()
    for member in public - {"subscribe", "spawn", "stats"}:  # These differ on purpose.
        pair = [getattr(getattr(module, name), member) for module in (statebus, blocking)]
        if inspect.isfunction(pair[0]):
            ours, twins = (inspect.signature(method).parameters.values() for method in pair)
            assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in twins]


def test_the_bus_takes_the_same_options():
    assert {"store", *Options.__annotations__} == {*inspect.signature(statebus.StateBus).parameters}


def test_subscribers_and_workers_take_the_same_options():
    named = {"self", "handler", "types", "session_id", "buffer"}
    parameters = inspect.signature(statebus.StateBus.subscribe).parameters
    assert {*named, *SubscribeOptions.__annotations__} == {*parameters}
    assert {"agent", *WorkerOptions.__annotations__} == {*inspect.signature(Worker).parameters}


def test_via_goes_with_the_default_options_only(bus):
    bus.subscribe(print, via=print, durable=None, concurrency=1).close()
    with pytest.raises(InvalidValueError, match="concurrency="):
        bus.subscribe(print, via=print, concurrency=2)


def test_writes_and_reads(bus):
    session = bus.session("a")
    session.add_message(Message.user("Hello"))
    session.set_metadata(owner="alice")
    assert session.update(lambda state: state.set_variable("n", 1) or "done") == "done"
    assert [event.seq for event in session.history(after=1)] == [2, 3]
    assert (session.snapshot().variables, session.snapshot(seq=1).variables) == ({"n": 1}, {})
    assert session.fork("b").snapshot().messages[0].text == "Hello"
    assert session.delete()
    assert [info.id for info in bus.sessions(where={"owner": "alice"})] == ["b"]
    assert bus.stats().events == 7
    with pytest.raises(InvalidValueError, match="bad"):
        session.set_variable("bad", {1})


def test_threads_lose_no_update(bus):
    def add_one(n):
        if n % 2:
            return bus.session("a").update(lambda s: s.set_variable("n", s.variables["n"] + 1))
        with bus.session("a").transaction() as state:
            return state.set_variable("n", state.variables["n"] + 1)

    bus.session("a").set_variable("n", 0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(200)))
    assert bus.session("a").snapshot().variables["n"] == 200


def test_a_transaction_is_all_or_nothing_and_refuses_a_write_from_inside(bus):
    session = bus.session("a")
    with pytest.raises(ReentrantError), session.transaction() as state:
        state.set_variable("lost", 1)
        bus.session("other").set_variable("fine", 1)
        assert session.snapshot().seq == 0
        session.set_variable("inner", 1)
    with session.transaction() as state:
        state.set_variable("kept", 1)
    session.set_variable("after", 1)
    assert list(session.snapshot().variables) == ["kept", "after"]
    with pytest.raises(MisuseError, match="has ended"):
        state.set_variable("late", 1)


def test_a_call_from_the_function_given_to_update_is_refused(bus):
    with pytest.raises(ReentrantError, match="own thread"):
        bus.session("a").update(lambda state: bus.session("b").snapshot())
    with pytest.raises(SystemExit):
        bus.session("a").update(lambda state: exit())
    assert bus.sessions() == []


def test_follow_replays_and_goes_on_with_another_buses_writes(bus, target):
    bus.session("a").set_variable("n", 1)
    with bus.session("a").follow() as fresh, bus.session("a").follow(0) as replay:
        with StateBus(target) as other:
            other.session("a").set_variable("n", 2)
        assert isinstance(next(fresh), Snapshot)
        assert [next(fresh).seq, next(replay).seq, next(replay).seq] == [2, 1, 2]
        bus.session("a").delete()
        with pytest.raises(SessionDeleted):
            next(fresh)


@pytest.mark.parametrize("closed", ["stream", "bus"])
def test_closing_from_another_thread_ends_an_iteration(bus, closed):
    seen = []
    with bus.session("a").watch(lambda state: state.variables.get("n")) as values:
        bus.session("a").set_variable("n", 1)
        closer = threading.Timer(0.05, values.close if closed == "stream" else bus.close)
        for value in values:
            seen.append(value)
            if value:
                closer.start()
    closer.join()
    assert seen == [None, 1]


def test_sessions_are_listed_and_watched_by_status(bus):
    with bus.watch_sessions(status="running") as pages:
        assert next(pages) == []
        with bus.session("a").turn():
            assert next(pages) == bus.sessions(status="running") != []
        assert next(pages) == bus.sessions(status="running") == []
        bus.close()
        assert list(pages) == []


def test_plugins_work_and_their_methods_can_be_called():
    with StateBus(plugins=[TokenCounter()], count_tokens=lambda message: 7) as bus:
        bus.session("a").add_message(Message.user("Hello"))
        [counter] = bus.plugins
        assert bus.call(counter.totals, "a").total == 7


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_can_be_called_from_under_another_event_loop(bus, backend):
    async def main():
        with bus.session("a").turn() as turn:
            turn.set_variable("n", 1)

    anyio.run(main, backend=backend)
    assert bus.session("a").snapshot().seq == 3


def test_a_closed_bus_refuses_calls_and_an_open_transaction_is_not_taken_for_stored(bus, target):
    session = bus.session("a")
    with pytest.raises(MisuseError, match="closed"), session.transaction() as state:
        state.set_variable("n", 1)
        bus.close()
    bus.close()
    with pytest.raises(MisuseError, match="closed"):
        session.snapshot()
    with StateBus(target) as again:
        assert again.sessions() == []


def test_a_store_that_cannot_open_raises_from_the_constructor(tmp_path):
    with pytest.raises(StoreError, match="missing"):
        StateBus(tmp_path / "missing" / "bus.db")
