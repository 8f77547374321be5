"""How much a worker asks of the store."""

import time

import anyio
import pytest

from statebus import StateBus
from statebus.stores import MemoryStore
from tests.plugins.support import until

pytestmark = pytest.mark.anyio


class CountingStore(MemoryStore):
    questions = pages = 0

    async def progress(self, name, session_ids):
        self.questions += 1
        return await super().progress(name, session_ids)

    async def read(self, session_id, after, limit):
        self.pages += 1
        return await super().read(session_id, after, limit)


async def test_a_stream_of_writes_is_asked_about_in_batches():
    async def note(event):
        heard.append(event.seq)

    store, heard = CountingStore(), []
    async with StateBus(store) as bus:
        bus.subscribe(note, durable="counter")
        await bus.drain()
        began, store.questions = time.monotonic(), 0
        for n in range(200):
            await bus.session("a").set_variable("n", n)
            await anyio.sleep(0.001)
        await until(lambda: len(heard) == 200)
        # A slow machine only widens this bound.
        assert store.questions <= 2 + (time.monotonic() - began) / 0.02
    assert heard == list(range(1, 201))


@pytest.mark.parametrize(("events", "pages"), [(2, 32), (100, 9)])
async def test_a_stuck_handler_has_few_long_pages_read_ahead_for_it(events, pages):
    async def stuck(event):
        await release.wait()
        heard.append(event)

    store, release, heard = CountingStore(), anyio.Event(), []
    async with StateBus(store) as bus:
        for name in range(50):
            await bus.session(str(name)).update(
                lambda state: [state.set_variable("n", n) for n in range(events)]
            )
        store.pages = 0
        bus.subscribe(stuck, durable="slow")
        await until(lambda: store.pages >= pages)
        await anyio.wait_all_tasks_blocked()
        read_ahead = store.pages
        release.set()
        await bus.drain()
    assert (read_ahead, len(heard)) == (pages, 50 * events)
