"""kill -9 at random moments. STATEBUS_LONG=1 makes it 200 on each store."""

import random

import anyio
import pytest

from statebus import StateBus
from tests.engine.support import LONG, Child
from tests.faults import workers
from tests.loop.support import check_window, results


async def kill_a_writer(target, chance):
    """Return the last seq that it reported for each session."""
    with Child(workers.write_for_ever, target) as child:
        await child.line()
        # One in five is killed while it opens the store.
        lines = [await child.line() for _ in range(chance.choice([0, 1, 5, 20, 60]))]
        await anyio.sleep(chance.uniform(0, 0.01))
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
        for _ in range(200 if LONG else 3):
            reported |= await kill_a_writer(durable, chance)
            await check(durable, reported)
        print(f"acknowledged: {reported}")
        assert reported

    anyio.run(main)
