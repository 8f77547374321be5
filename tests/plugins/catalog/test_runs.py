"""Queued messages, edited approvals and retried calls, as the plugins count them."""

import anyio
import pytest

from statebus import Message, ToolUseBlock
from statebus.integrations.kit import connect
from statebus.plugins import Catalog, TokenCounter, Worker
from tests.engine.support import Gate, reached
from tests.plugins.catalog.support import found, rows
from tests.plugins.support import running
from tests.runs.support import Counted, Model, answered, say

pytestmark = pytest.mark.anyio
CALLS = "SELECT status, input FROM {t}tool_calls"


async def test_an_edited_call_that_starts_twice_is_one_row_with_what_ran(durable, place):
    slow, catalog = Counted(Gate()), Catalog(place)
    worker = Worker(Model({"t": slow}, retry_safe=["t"]), drain=0)
    async with running(durable, catalog, worker) as bus:
        session = bus.session("a")
        await session.set_permissions(mode="ask")
        await say(session, "use t")
        state = await reached(session, lambda state: state.status == "waiting")
        await session.approve(state.pending_calls[0], input={"word": "otter"})
        with anyio.fail_after(30):
            await slow.gate.reached.wait()
    async with running(durable, catalog := Catalog(place)) as bus:
        await bus.drain()
        assert await rows(place or durable, CALLS) == [("allowed", '{"word":"otter"}')]
    async with running(durable, catalog := Catalog(place), Worker(Model({"t": Counted()}))) as bus:
        state = await answered(bus.session("a"))
        for _ in range(2):
            assert await found(catalog, "otter") == [state.messages[1].id]
            assert await rows(place or durable, CALLS) == [("finished", '{"word":"otter"}')]
            totals = "SELECT count(*), sum(tokens) FROM {t}messages"
            assert await rows(place or durable, totals) == [(4, state.token_count)]
            await catalog.rebuild()


async def test_a_queued_message_counts_once_it_is_taken_up(durable, place):
    over, catalog = [], Catalog(place)
    counter = TokenCounter(5, lambda session_id, total: over.append(total))
    async with running(durable, catalog, counter) as bus:
        session = bus.session("a")
        await session.send(Message.user("otters", id="m"))
        assert (await found(catalog, "otters"), over) == ([], [])
        async with session.turn() as turn:
            await turn.add_message((await turn.snapshot()).inbox[0])
        assert (await found(catalog, "otters"), over) == (["m"], [6])
        assert (await counter.totals("a")).total == 6


async def test_a_result_that_comes_again_changes_its_calls_row(durable, catalog, where):
    async with connect(catalog.bus).run("a") as run:
        await run.reply().end(Message.assistant(ToolUseBlock("t", id="c")))
        await run.finish_tool("c", "lost", is_error=True)
        await catalog.bus.drain()
        await run.finish_tool("c", "otter")
    await catalog.bus.drain()
    assert await rows(where, "SELECT is_error, error_type FROM {t}tool_calls") == [(False, None)]
    assert (len(await found(catalog, "otter")), await found(catalog, "lost")) == (1, [])
