"""What a worker asks of a store in which nothing happens."""

import anyio
import pytest

from statebus import StateBus
from statebus._engine.delivery import moves
from statebus.stores import MemoryStore
from tests.engine.support import eventually
from tests.runs.support import Model, working

pytestmark = pytest.mark.anyio


class Silent(MemoryStore):
    """Notifies nobody, and keeps whether each listing of all sessions was for a later page."""

    def __init__(self):
        super().__init__()
        self.paged = []

    async def listen(self, moved):
        await anyio.sleep_forever()

    async def sessions(self, limit, after=None, labels=()):
        if not labels:
            self.paged.append(after is not None)
        return await super().sessions(limit, after, labels)


async def test_the_last_burst_of_writes_is_not_read_for_ever_and_the_next_is_noticed(monkeypatch):
    for name, seconds in {"_LOOK_EVERY": 0.005, "_SETTLED": 0.02, "_OVERLAP": 60}.items():
        monkeypatch.setattr(moves, name, seconds)
    store, heard, ids = Silent(), set(), {f"s{n}" for n in range(40)}
    async with working(store, Model()) as bus, StateBus(store) as other:
        with bus._core.moves.hear(heard.add):
            for burst in range(2):
                for session_id in ids:
                    await other.session(session_id).set_variable("burst", burst)
                await eventually(lambda: heard >= ids)
                store.paged.clear()
                await eventually(lambda: store.paged[-5:] == [False] * 5)
                heard.clear()
