"""Guards on replies and tool results, where a refusal must still leave a valid history."""

import anyio
import pytest

from statebus import Message, StateBus, ToolUseBlock, Usage
from statebus.errors import RefusedError
from statebus.events import LateToolResult, ToolExecuted
from tests.guards.support import Guarding, logged, texts
from tests.loop.support import asked, check_window, endings, never, results, statuses

pytestmark = pytest.mark.anyio
WITHHELD = "The result was withheld: not here"


async def test_a_reply_is_stored_and_its_calls_run_as_the_guards_left_it(session):
    seen = []
    async with session.turn() as turn:
        async with turn.reply() as reply:
            await reply.text("a sec")
            await reply.text("ret")
            await reply.tool_call("f", '{"word": "secret"}')
        await turn.run_tool(reply.tool_calls[0], lambda word: seen.append(word))
    assert (reply.message.text, seen) == ("a #", ["#"])
    assert (await session.snapshot()).messages[0] == reply.message
    assert "secret" not in await logged(session)


async def test_the_callers_own_copy_of_a_call_runs_with_the_guarded_arguments(session):
    message, seen = Message.assistant([ToolUseBlock("f", {"word": "secret"})]), []
    async with session.turn() as turn:
        await turn.add_message(message)
        await turn.run_tool(message.tool_calls[0], lambda word: seen.append(word))
    assert seen == ["#"]


async def test_a_change_to_the_text_of_arguments_reaches_the_input_and_usage_is_kept():
    def rebuild(message):
        call = message.tool_calls[0].replace(arguments='{"n": 2}')
        return Message.assistant([call], id=message.id)

    async with StateBus(plugins=[Guarding(rebuild)]) as bus, bus.session("s").turn() as turn:
        async with turn.reply() as reply:
            await reply.tool_call("f", '{"n": 1}')
            await reply.usage(Usage(3, 4))
        assert (reply.tool_calls[0].input, (await turn.snapshot()).usage) == ({"n": 2}, Usage(3, 4))


async def test_a_refused_reply_leaves_only_its_usage_and_the_turn_can_go_on(session):
    async with session.turn() as turn:
        await turn.add_message(Message.user("Hi"))
        with pytest.raises(RefusedError, match="not here"):
            async with turn.reply() as reply:
                await reply.tool_call("f")
                await reply.usage(Usage(3, 4))
                await reply.text("banned")
        assert (reply.message.content, reply.tool_calls) == ((), [])
        async with turn.reply() as reply:
            await reply.text("Sorry")
    state = await session.snapshot()
    assert (await texts(session), state.usage) == (["Hi", "Sorry"], Usage(3, 4))
    assert (state.draft, state.open_calls, state.status) == (None, [], "idle")


@pytest.mark.parametrize(("said", "kept"), [("secret", ["#"]), ("banned", [])])
@pytest.mark.parametrize("how", ["error", "cancelled"])
async def test_a_reply_that_is_cut_short_is_guarded(session, said, kept, how):
    async def speak():
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text(said)
            if how == "error":
                raise OSError("the model went away")
            await session.cancel()
            await anyio.sleep_forever()

    if how == "error":
        with pytest.raises(OSError, match="went away"):
            await speak()
    else:
        await speak()
    assert (await texts(session), await endings(session)) == (kept, [how])


@pytest.mark.parametrize(("said", "kept"), [("secret", ["#"]), ("banned", [])])
async def test_a_reply_that_is_recovered_is_guarded(bus, elsewhere, said, kept):
    crashed = bus.session("crashed")
    async with elsewhere.turn() as turn, turn.reply() as reply:
        await reply.text(said)
        await reply.usage(Usage(3, 4))
        await crashed.restore(await elsewhere.history())  # The log as a crash here leaves it.
    assert await crashed.recover()
    state = await crashed.snapshot()
    assert (await texts(crashed), state.usage, state.status) == (kept, Usage(3, 4), "idle")


@pytest.mark.parametrize(("said", "kept"), [("secret", "#"), ("banned", WITHHELD)])
async def test_every_kind_of_result_is_guarded(session, said, kept):
    def fail():
        raise ValueError(said)

    async with session.turn() as turn:
        run, raises, outside, denied = await asked(turn, "run", "raises", "outside", "denied")
        returned = [
            await turn.run_tool(run, lambda: said),
            await turn.run_tool(raises, fail),
            await session.finish_tool(outside, said),
        ]
        assert await session.finish_tool(outside, said) == returned[-1]
        await session.deny(denied, said)
        returned.append(await turn.run_tool(denied, never))
    state, log = await session.snapshot(), await session.history()
    assert returned == results(state) == [e.result for e in log if type(e) is ToolExecuted]
    assert all(result.text.endswith(kept) for result in returned)
    types = [None, "error", None] if kept == "#" else ["withheld"] * 3
    assert [result.error_type for result in returned] == [*types, "denied"]
    assert not [event for event in log if type(event) is LateToolResult]
    assert said not in await logged(session) and check_window(state)


@pytest.mark.parametrize(("said", "kept"), [("secret", "#"), ("banned", WITHHELD)])
async def test_a_late_result_is_guarded(session, said, kept):
    async def overtaken():
        await session.finish_tool(call, "first")
        return said

    async with session.turn() as turn:
        (call,) = await asked(turn, "f")
        assert (await turn.run_tool(call, overtaken)).text == "first"
    assert (await session.finish_tool(call, said)).text == "first"
    late = [e.result.text for e in await session.history() if type(e) is LateToolResult]
    assert late == [kept, kept]


@pytest.mark.parametrize("error", [RefusedError("no"), KeyError("bug"), SystemExit()])
async def test_a_guard_that_passes_nothing_cannot_keep_a_turn_from_ending(target, error, caplog):
    def reject(message):
        raise error

    async def stop():
        plugin.function = reject
        async with turn.reply() as reply:
            await reply.text("More")
            await session.cancel()
            await anyio.sleep_forever()

    plugin = Guarding(lambda message: None)
    async with StateBus(target, plugins=[plugin]) as bus:
        session = bus.session("s")
        async with session.turn() as turn:
            await turn.run_tool(*await asked(turn, "stop"), stop)
        async with session.turn("reject"):
            state = await session.snapshot()
        assert await endings(session) == ["cancelled", "completed"]
    assert (statuses(state), state.draft) == ({"stop": "interrupted"}, None)
    assert len(check_window(state)) == 3
    caplog.clear()
