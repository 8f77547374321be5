"""kill -9 at random moments. STATEBUS_LONG=1 makes it 200 on each store."""

import itertools
import random

import anyio
import pytest

from statebus import StateBus
from tests.engine.support import LONG, Child
from tests.faults import workers
from tests.loop.support import check_window, results


async def kill_a_writer(target, count, delay):
    """Kill it a moment after that many reports, and return its last seq for each session."""
    with Child(workers.write_for_ever, target) as child:
        await child.line()
        lines = [await child.line() for _ in range(count)]
        await anyio.sleep(delay)
        child.kill()
        lines += await child.output()
    return {name: int(seq) for name, seq in map(str.split, lines)}


async def check(target, reported):
    async with StateBus(target) as bus:
        for name in workers.LEDGERS:
            state = await bus.session(name).snapshot()
            n = state.variables.get("n", 0)
            assert (state.seq, len(state.messages), state.variables.get("copy", 0)) == (3 * n, n, n)
            assert state.seq >= reported.get(name, 0)
        chat = bus.session("chat")
        state = await chat.snapshot()
        assert state.seq >= reported.get("chat", 0)
        check_window(state)
        async with chat.turn():
            recovered = await chat.snapshot()
        assert recovered.draft is None
        assert all(record.status == "pending" for record in recovered.open_calls)
        assert len(results(recovered)) == len(recovered.tool_calls) - len(recovered.open_calls)
        if state.draft and state.draft.text:
            assert recovered.messages[recovered.index_of(state.draft.id)].text.startswith(
                state.draft.text
            )
        check_window(recovered)


@pytest.mark.timeout(3600 if LONG else 180)
def test_each_reopening_holds_every_acknowledged_write_and_no_half_of_one(durable):
    async def main():
        chance, reported = random.Random(None if LONG else 9), {}
        # A writer that has reported nothing is killed while it opens the store.
        counts = itertools.cycle([0, 60, 1, 5, 20])
        for count in itertools.islice(counts, 200 if LONG else 2):
            reported |= await kill_a_writer(durable, count, chance.uniform(0, 0.01))
            await check(durable, reported)
        print(f"acknowledged: {reported}")
        assert reported

    anyio.run(main)
