import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from statebus.blocking import StateBus
from tests.conftest import ROOT

# Tk belongs to a process's main thread, so the window gets a process of its own.
DRIVER = """
import sys
from examples.tk_chat import Chat, StateBus

def steps():
    def type_in(text):
        chat.entry.insert(0, text)
        chat.entry.focus_force()
        chat.update()
        chat.entry.event_generate("<Return>")

    def shown(text):
        while text not in chat.view.get("1.0", "end"):
            yield

    type_in("hi")
    yield from shown("user: hi\\n\\nassistant: You said: hi")
    type_in("again " * 2000)
    yield from shown("said: again")
    chat.stop.invoke()
    yield from shown("(stopped)")
    type_in("bye for now")
    yield from shown("user: bye")
    chat.destroy()

def advance(script):
    for _ in script:
        return chat.after(10, advance, script)

with StateBus(sys.argv[1]) as bus:
    chat = Chat(bus)
    chat.after(0, advance, steps())
    chat.mainloop()
"""


@pytest.fixture
def display():
    if not (shutil.which("Xvfb") and importlib.util.find_spec("_tkinter")):
        pytest.skip("needs Xvfb (Debian's xvfb) and a Python with tkinter")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield f":{int(server.stdout.readline())}"
        finally:
            server.terminate()


def test_the_window_streams_stops_and_closes_in_the_middle_of_a_reply(display, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, tmp_path / "chat.db"],
        env=os.environ | {"DISPLAY": display},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")
    with StateBus(tmp_path / "chat.db") as bus:
        replies = bus.session("chat").snapshot().messages[1::2]
    assert [m.interrupted for m in replies] == [False, True, False]
    assert replies[2].text == "You said: bye for now "
