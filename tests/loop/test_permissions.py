import anyio
import pytest

from statebus import Rule
from statebus.errors import ToolStateError, TurnLostError
from tests.engine.support import folded, reached, together
from tests.loop.support import asked, calls, check_window, done, never, statuses

pytestmark = pytest.mark.anyio


async def once_asked(session, call, answer):
    def is_asking(state):
        return call.key in state.tool_calls and state.tool_calls[call.key].status == "asking"

    state = await reached(session, is_asking)
    assert (state.status, state.has_awaiting_tool_calls) == ("waiting", True)
    await answer()


async def verdict(turn, name, **input):
    """Try a call, and say whether it ran, was denied or was asked about."""
    (call,) = await calls(turn, name, id="same", **input)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(turn.run_tool, call, done)
        undecided = ("pending", "running")
        state = await reached(
            turn.session, lambda s: s.tool_calls[call.key].status not in undecided
        )
        tasks.cancel_scope.cancel()
    return state.tool_calls[call.key].outcome or "asking"


@pytest.mark.embedded
async def test_rules_are_checked_as_deny_then_ask_then_allow_then_the_mode(session):
    rules = [
        Rule("allow", "shell"),
        Rule("ask", "shell", {"command": "git push*"}),
        Rule("deny", "sh*", {"command": "*--force*"}),
    ]
    async with session.turn() as turn:
        assert await verdict(turn, "shell", command="git push --force") == "success"
        await turn.set_permissions(mode="deny", rules=rules)
        assert await verdict(turn, "shell", command="git status") == "success"
        assert await verdict(turn, "shell", command="git push") == "asking"
        assert await verdict(turn, "shell", command="git push\n--force") == "denied"
        assert await verdict(turn, "browser") == "denied"
        await turn.set_permissions(mode="ask")
        assert await verdict(turn, "browser") == "asking"


async def test_an_approval_comes_from_elsewhere_and_the_timeout_starts_only_then(
    session, elsewhere
):
    async def approve_slowly():
        await anyio.sleep(0.1)
        await elsewhere.approve(call.key)

    await session.set_permissions(mode="ask")
    async with session.turn() as turn:
        (call,) = await asked(turn, "send")
        result, failure = await together(
            (turn.run_tool, call, done, 0.08), (once_asked, elsewhere, call, approve_slowly)
        )
    assert (result.content, failure) == ("done", None)


@pytest.mark.parametrize("how", ["a person", "a new rule"])
async def test_a_denied_tool_never_runs(session, elsewhere, how):
    async def deny():
        if how == "a person":
            await elsewhere.deny(call.key, "Not on Fridays")
        else:
            await elsewhere.set_permissions(rules=[Rule("deny", "send")])

    await session.set_permissions(mode="ask")
    async with session.turn() as turn:
        (call,) = await asked(turn, "send")
        result, _ = await together(
            (turn.run_tool, call, never), (once_asked, elsewhere, call, deny)
        )
    assert (result.is_error, result.error_type) == (True, "denied")
    assert ("Fridays" in result.content) == (how == "a person")
    check_window(await session.snapshot())


async def test_a_repeated_click_approves_no_new_call_with_the_same_id(session):
    await session.set_permissions(mode="ask")
    async with session.turn() as turn:
        (old,) = await asked(turn, "pay", id="same", amount=5)
        await session.approve(old.key)
        await turn.run_tool(old, done)
        assert await verdict(turn, "pay", amount=5) == "asking"
        for click in (old.key, old):
            with pytest.raises(ToolStateError, match="finished"):
                await session.approve(click)
        assert [record.status for record in (await turn.snapshot()).open_calls] == ["asking"]


async def test_of_two_answers_at_once_one_counts(session, elsewhere):
    async with session.turn() as turn:
        (call,) = await asked(turn, "pay")
    outcomes = await together((session.approve, call.key), (elsewhere.approve, call.key))
    assert {type(outcome) for outcome in outcomes} == {type(None), ToolStateError}


@pytest.mark.embedded
async def test_an_answer_that_is_remembered_covers_those_very_arguments(session):
    await session.set_permissions(rules=[Rule("ask", "shell")])
    async with session.turn() as turn:
        await session.approve(*await asked(turn, "shell", command="rm *.tmp"), remember=True)
        await session.deny(*await calls(turn, "shell", command="halt"), remember=True)
        assert await verdict(turn, "shell", command="rm *.tmp") == "success"
        assert await verdict(turn, "shell", command="halt") == "denied"
        assert await verdict(turn, "shell", command="rm -rf / a.tmp") == "asking"
        assert await verdict(turn, "shell", command="rm *.tmp", sudo=True) == "asking"


@pytest.mark.embedded
async def test_a_deny_rule_outranks_an_earlier_approval_and_stops_a_handover(session):
    async with session.turn() as turn:
        run, submitted = await asked(turn, "run", "submitted")
        await session.approve(run)
        await session.set_permissions(rules=[Rule("deny")])
        await turn.run_tool(run, never)
        assert await turn.submit_tool(submitted) is False
    assert statuses(await session.snapshot()) == {"run": "denied", "submitted": "denied"}


async def test_a_reset_ends_the_wait_for_an_approval(session, elsewhere):
    await session.set_permissions(mode="ask")
    async with session.turn() as turn:
        (call,) = await asked(turn, "send")
        outcome, _ = await together(
            (turn.run_tool, call, never), (once_asked, elsewhere, call, elsewhere.reset)
        )
    assert type(outcome) is TurnLostError


async def test_remembered_answers_cost_the_same_however_many_there_are(session):
    texts = [f"[{n}]*? " + "x" * 500 for n in range(40)]
    async with session.turn() as turn:
        await turn.set_permissions(mode="ask")
        for text in texts:
            await turn.approve(*await asked(turn, "write", text=text), remember=True)
        for text in (texts[0], texts[-1]):
            assert not (await turn.run_tool(*await asked(turn, "write", text=text), done)).is_error
        await turn.set_permissions(mode="deny")
        other = texts[-1].replace("*?", "ab")
        assert (await turn.run_tool(*await asked(turn, "write", text=other), never)).is_error
    history = await session.history()
    assert max(len(repr(event.to_dict())) for event in history[:-12]) < 6000
    assert len(folded("s", history).permissions.rules) == 40
