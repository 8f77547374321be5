"""The rules that a bus puts under every session."""

import anyio
import pytest

from statebus import Permissions, Rule, StateBus, blocking
from statebus.errors import InvalidValueError
from tests.loop.support import asked, done, never, statuses

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]
RULES = Permissions(rules=[Rule("deny", "rm"), Rule("ask", "pay")])


@pytest.fixture
async def bus(target):
    async with StateBus(target, permissions=RULES) as bus:
        yield bus


async def test_nothing_in_a_session_lifts_a_deny_rule(session):
    for clear in session.reset, session.delete:
        async with session.turn() as turn:
            await turn.set_permissions([Rule("allow", "rm")])
            run, outside, _ = await asked(turn, "rm", "rm", "ls")
            await session.approve(run, remember=True)
            assert (await turn.run_tool(run, never)).error_type == "denied"
            assert not await turn.submit_tool(outside)
        await clear()
    async with session.turn() as turn:
        for call in await asked(turn, "rm", "ls"):
            await turn.run_tool(call, done)
    state = await session.snapshot()
    assert (statuses(state), state.permissions) == (
        {"rm": "denied", "ls": "success"},
        Permissions(),
    )


async def test_an_approval_answers_an_ask_rule_for_one_call_even_if_remembered(session):
    async with session.turn() as turn:
        for call in await asked(turn, "pay", "pay"):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(turn.run_tool, call, done)
                async with session.watch(lambda s, key=call.key: s.tool_calls[key].status) as seen:
                    while (status := await anext(seen)) == "pending":
                        pass
                assert status == "asking"
                await session.approve(call, remember=True)
    assert [r.outcome for r in (await session.snapshot()).tool_calls.values()] == ["success"] * 2


async def test_a_stricter_session_wins(session):
    await session.set_permissions(mode="deny")
    async with session.turn() as turn:
        for call in await asked(turn, "pay", "ls"):
            assert (await turn.run_tool(call, never)).error_type == "denied"


async def test_each_bus_applies_its_own_rules(elsewhere):
    async with elsewhere.turn() as turn:
        assert (await turn.run_tool(*await asked(turn, "rm"), done)).text == "done"


def test_the_blocking_bus_takes_rules_and_a_mode():
    only_ls = Permissions("deny", [Rule("allow", "ls")])
    with blocking.StateBus(permissions=only_ls) as bus, bus.session("s").turn() as turn:
        with turn.reply() as reply:
            reply.tool_call("ls")
            reply.tool_call("cat")
        outcomes = [turn.run_tool(call, lambda: "ok").error_type for call in reply.tool_calls]
    assert outcomes == [None, "denied"]


def test_a_bare_list_of_rules_is_refused():
    with pytest.raises(InvalidValueError, match=r"permissions: expected Permissions\(rules="):
        StateBus(permissions=[Rule("deny")])
