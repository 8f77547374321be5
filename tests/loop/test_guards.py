"""Mistakes of a model or an app that must not run the wrong tool, or lose a value."""

import pytest

from statebus import Message, Rule, ToolUseBlock
from statebus.errors import InvalidValueError

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def run(session, name, input, tools):
    async with session.turn() as turn:
        message = Message.assistant([ToolUseBlock(name, input)])
        await turn.add_message(message)
        return await turn.run_tool(message.tool_calls[0], tools)


async def test_an_invented_tool_gets_an_error_that_names_the_real_ones(bus):
    tools = {"add": lambda a, b: a + b}
    result = await run(bus.session("s"), "plus", {}, tools)
    assert (result.error_type, "add" in result.content) == ("unknown_tool", True)
    assert (await run(bus.session("s"), "add", {"a": 1, "b": 2}, tools)).content == "3"


@pytest.mark.parametrize(
    ("pattern", "value"),
    [("/etc/*", ["a", "/etc/x"]), ("/etc/*", {"to": "/etc/x"}), ("True", True), ("true", True)],
)
async def test_a_deny_rule_sees_into_lists_and_objects(bus, pattern, value):
    session = bus.session("s")
    await session.set_permissions([Rule("deny", "rm", {"x": pattern})])
    assert (await run(session, "rm", {"x": value}, lambda x: "ran")).error_type == "denied"


async def test_an_allow_rule_does_not(bus):
    session = bus.session("s")
    await session.set_permissions([Rule("allow", "rm", {"x": "/tmp/*"})], mode="deny")
    assert (await run(session, "rm", {"x": ["/tmp/a", "/"]}, lambda x: "ran")).is_error


async def test_a_turns_variable_cannot_take_the_place_of_the_sessions(bus):
    session = bus.session("s")
    await session.set_variable("city", "Oslo")
    async with session.turn() as turn:
        with pytest.raises(InvalidValueError, match="would go with the turn"):
            await turn.set_variable("city", "Bergen", scope="turn")
    assert (await session.snapshot()).variables == {"city": "Oslo"}
