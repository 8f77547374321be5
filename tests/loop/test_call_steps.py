"""Every step from every status of a call, against a table that is written out here on its own."""

import anyio
import pytest

from statebus import Message, Rule
from statebus.errors import ToolStateError
from tests.engine.support import reached
from tests.loop.support import calls, done, hangs, statuses

pytestmark = pytest.mark.anyio

ACTIONS = ("approve", "deny", "run", "submit", "finish")
#: What each action makes of the call. None is a refusal.
TABLE = {
    "pending": ("allowed", "denied", "success", "submitted", "error"),
    "asking": ("allowed", "denied", "asking", "asking", "error"),
    "allowed": (None, "denied", "success", "submitted", "error"),
    "running": (None, None, None, None, "error"),
    "submitted": (None, None, None, None, "error"),
    "finished": (None, None, "success", "success", None),
}


async def bring_to(status, turn, call):
    async with anyio.create_task_group() as tasks:
        if status == "asking":
            await turn.set_permissions(rules=[Rule("ask", call.name)])
            tasks.start_soon(turn.run_tool, call, hangs)
            await reached(turn.session, lambda state: statuses(state)[call.name] == status)
            tasks.cancel_scope.cancel()
    if status == "allowed":
        await turn.approve(call)
    elif status == "submitted":
        await turn.submit_tool(call)
    elif status == "finished":
        await turn.run_tool(call, done)


async def act(action, turn, call, waits):
    steps = {
        "approve": lambda: turn.approve(call.key),
        "deny": lambda: turn.deny(call.key),
        "run": lambda: turn.run_tool(call, done),
        "submit": lambda: turn.submit_tool(call),
        "finish": lambda: turn.add_message(Message.tool_result(call, "no", is_error=True)),
    }
    with anyio.move_on_after(0.01 if waits else None) as scope:
        await steps[action]()
    assert scope.cancelled_caught == waits


@pytest.mark.parametrize("status", TABLE)
async def test_each_step_is_taken_or_refused_with_the_call_its_status_and_the_step(session, status):
    async def check(action, call, expected):
        before = await turn.snapshot()
        assert before.tool_calls[call.key].status == status
        if expected is not None:
            await act(action, turn, call, waits=expected == "asking")
            assert statuses(await turn.snapshot())[action] == expected
            return
        with pytest.raises(ToolStateError) as caught:
            await act(action, turn, call, waits=False)
        assert all(word in str(caught.value) for word in (call.key, status, f"cannot {action}"))
        assert await turn.snapshot() == before

    async with session.turn() as turn:
        for call, expected in zip(await calls(turn, *ACTIONS), TABLE[status], strict=True):
            await bring_to(status, turn, call)
            async with anyio.create_task_group() as tasks:
                if status == "running":
                    tasks.start_soon(turn.run_tool, call, hangs)
                    await reached(session, lambda s, name=call.name: statuses(s)[name] == status)
                await check(call.name, call, expected)
                tasks.cancel_scope.cancel()
