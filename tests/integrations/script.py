"""One scripted model and one set of tools, which each framework's driver dresses as its own.

A driver is the class ``Driver`` in ``tests/integrations/<framework>/driver.py``:

- ``Driver(store, script)`` builds a real agent. With ``store=None`` it uses the framework alone,
  and the framework's usual way of keeping a conversation in memory.
- ``await driver.arun(session_id, text)`` and ``driver.run(session_id, text)`` make one run, by the
  framework's plain async and sync call, and return an `Outcome`. With ``text=None`` the run goes on
  from what the session holds, such as an answered approval.
- ``await driver.approve(session_id)`` approves the waiting calls in the framework's own way, and
  returns the `Outcome` of the run that follows.
- ``await driver.stored(session_id)`` returns the framework's own history, read from the store.
  ``driver.held(session_id)`` returns that history as the framework had it after this driver's last
  run. The two are equal if the history comes back exactly.

The tool ``pay`` needs an approval, declared in the framework's own way. Each reply reports `USAGE`.
"""

import json
import time
import uuid
from pathlib import Path
from typing import NamedTuple

#: The input and output tokens of each reply.
USAGE = 11, 7
#: A story goes on until the gate opens, or for this many words.
_LONGEST = 6000
_CALLS = {
    "weather": [("get_weather", {"city": "Oslo"})],
    "two cities": [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})],
    "pay": [("pay", {"amount": 5})],
    "dig": [("dig", {"depth": 3})],
}


class Call(NamedTuple):
    id: str
    name: str
    input: dict


class Answer(NamedTuple):
    """The model waits ``pause`` seconds after each piece of text, and then makes the calls."""

    pieces: object
    calls: list
    pause: float = 0.0


class Outcome(NamedTuple):
    """``status`` is answered, with the final ``text``, or else waiting or stopped."""

    status: str
    text: str | None = None


class Script:
    """Keeps what happens in a folder, so that a test can watch another process."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def respond(self, seen):
        """``seen`` is the model's input as ``(kind, text)`` pairs, with no system prompt.

        The kinds are user, assistant, call (whose text is the tool's name) and result.
        """
        self._note("requests", seen)
        kind, text = seen[-1]
        if kind == "result":
            return Answer(["The tool ", "said: ", text], [])
        if text == "story":
            return Answer(self._story(), [], 0.01)
        if text in _CALLS:
            calls = [Call(f"call_{uuid.uuid4().hex[:12]}", *call) for call in _CALLS[text]]
            return Answer(["One ", "moment."], calls)
        return Answer(["You said ", text, f" after {len(seen) - 1} items."], [])

    def _story(self):
        for number in range(_LONGEST):
            yield f"word{number} "
            if number > 2 and self._is_open():
                return

    def get_weather(self, city: str) -> str:
        """Say what the weather is."""
        self._note("tools", f"get_weather {city}")
        return f"Sunny in {city}"

    def pay(self, amount: int) -> str:
        """Pay an amount."""
        self._note("tools", f"pay {amount}")
        return f"Paid {amount}"

    def dig(self, depth: int) -> str:
        """Dig until the gate opens."""
        self._note("tools", f"dig {depth}")
        deadline = time.monotonic() + 60
        while not self._is_open() and time.monotonic() < deadline:
            time.sleep(0.01)
        return f"Dug {depth}"

    def open_gate(self):
        (self.folder / "gate").touch()

    def _is_open(self):
        return (self.folder / "gate").exists()

    @property
    def requests(self):
        """What the model was shown, each time."""
        return [[tuple(pair) for pair in seen] for seen in self._notes("requests")]

    @property
    def tool_runs(self):
        return self._notes("tools")

    def _note(self, name, value):
        with (self.folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(value) + "\n")

    def _notes(self, name):
        path = self.folder / f"{name}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]
