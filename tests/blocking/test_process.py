import signal
import subprocess
import sys
import threading

import pytest

from statebus.blocking import StateBus
from tests.conftest import ROOT

OPENING = """
import signal, sys, threading, time
from statebus.blocking import StateBus
signal.signal(signal.SIGINT, signal.default_int_handler)
bus = StateBus(sys.argv[1])
session = bus.session("a")
def ready():
    print("ready", flush=True)
"""


@pytest.fixture
def run(tmp_path):
    """Run a script that never closes its bus, and return its exit code, stderr and session."""

    def run(script, interrupt=False):
        command = [sys.executable, "-W", "error", "-c", OPENING + script, tmp_path / "bus.db"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as child:
            try:
                if interrupt:
                    assert child.stdout.readline() == "ready\n"
                    child.send_signal(signal.SIGINT)
                _, stderr = child.communicate(timeout=60)
            finally:
                child.kill()
        with StateBus(tmp_path / "bus.db") as bus:
            return child.returncode, stderr, bus.session("a").snapshot()

    return run


def test_a_forgotten_close_keeps_writes_and_ends_the_open_turn(run):
    code, stderr, state = run("""
bus.subscribe(lambda event: None)
bus.subscribe(lambda event: None, via=lambda callback: None, buffer=1)
session.follow().__enter__()
session.set_variable("n", 1)
reply = session.turn().__enter__().reply().__enter__()
reply.text("stored")
reply.text(" and buffered")
""")
    assert (code, stderr, state.variables, state.status) == (0, "", {"n": 1}, "idle")
    assert state.messages[0].text == "stored and buffered"


WAITS = {
    "a tool": "turn.run_tool(reply.tool_calls[0], lambda: ready() or time.sleep(600))",
    "a feed": "with session.follow() as feed: ready(), list(feed)",
    "the model": "ready(), time.sleep(600)",
    "writes": "ready(), [turn.set_variable('n', n) for n in range(10**7)]",
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_the_turn_and_leaves_the_bus_usable(run, wait):
    script = f"""
try:
    with session.turn() as turn:
        with turn.reply() as reply:
            reply.tool_call("slow")
        {wait}
except KeyboardInterrupt:
    session.set_variable("outcome", session.history()[-1].outcome)
"""
    code, stderr, state = run(script, interrupt=True)
    assert (code, stderr, state.variables["outcome"]) == (0, "", "interrupted")


def test_a_forked_child_is_refused_instead_of_left_waiting(run):
    code, _, state = run("""
import os, warnings
from statebus.errors import MisuseError
warnings.simplefilter("ignore", DeprecationWarning)
if not os.fork():
    try:
        session.snapshot()
    except MisuseError:
        os._exit(7)
session.set_variable("child", os.waitstatus_to_exitcode(os.wait()[1]))
""")
    assert (code, state.variables) == (0, {"child": 7})


def test_a_closed_bus_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with StateBus(tmp_path / "bus.db") as bus:
        bus.subscribe(lambda event: None)
        bus.session("a").set_variable("n", 1)
        started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(10)
    assert started and not any(thread.is_alive() for thread in started)
