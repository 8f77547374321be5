from statebus.events import SessionRemoved
from tests.engine.support import eventually


class Heard(list):
    """An async handler that keeps what it hears, and raises for the values in ``poison``."""

    def __init__(self, *poison):
        self.poison = set(poison)

    async def __call__(self, event):
        if getattr(event, "value", None) in self.poison:
            raise ValueError(f"cannot take {event.value}")
        self.append(event)

    def seqs(self, session_id="s"):
        mine = [event for event in self if event.session_id == session_id]
        return ["removed" if isinstance(e, SessionRemoved) else e.seq for e in mine]

    async def reaches(self, count):
        await eventually(lambda: len(self) >= count)


async def write(bus, session_id, *values):
    for value in values:
        await bus.session(session_id).set_variable("k", value)
