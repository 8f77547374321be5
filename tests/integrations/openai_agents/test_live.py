"""Streams, Stop, the transcript as the history, and what is refused."""

import asyncio
import subprocess
import sys
from pathlib import Path

import agents
import pytest
from agents import Agent, Runner

from statebus import Message, Plugin, guard
from statebus.errors import InvalidValueError, MisuseError, RefusedError, SetupError
from statebus.events import ReplyDelta
from statebus.integrations.openai_agents import RunStoppedError, StateBusSession, live
from statebus.plugins import Worker
from tests.integrations.openai_agents.driver import Driver, seen_in
from tests.integrations.openai_agents.support import Redactor, Tools, call, chatting, say
from tests.integrations.openai_agents.test_same_runs import City
from tests.integrations.script import Script

pytestmark = pytest.mark.anyio

ECHO = [say("Wait"), call("echo", "a", text="x")]
DONE = [say("Done")]


async def until(chat, test):
    async with chat.session.watch(lambda state: bool(test(state))) as values:
        while not await anext(values):
            pass


def name_of(event):
    return event.data.type if event.type == "raw_response_event" else getattr(event, "name", "")


async def test_a_reader_gets_the_sdks_own_events():
    theirs = Runner.run_streamed(Tools().agent(ECHO, DONE), "Hi")
    expected = [name_of(event) async for event in theirs.stream_events()]
    async with chatting() as chat:
        result = chat.runner.run_streamed(Tools().agent(ECHO, DONE), "Hi", session_id="s")
        assert (result.is_complete, result.final_output, result.new_items) == (False, None, [])
        assert [name_of(event) async for event in result.stream_events()] == expected
        assert (result.is_complete, result.final_output) == (True, "Done")
        assert (await chat.state()).status == "idle"
        assert result.to_input_list() == await chat.items()


async def test_viewers_get_tokens_though_nobody_reads_the_events():
    async with chatting() as chat:
        deltas = []
        chat.bus.subscribe(deltas.append, ReplyDelta)
        result = chat.runner.run_streamed(Tools().agent(ECHO, DONE), "Hi", session_id="s")
        await until(chat, lambda state: state.answer and state.status == "idle")
        assert deltas
        assert "tool_output" in [name_of(event) async for event in result.stream_events()]


async def test_a_reader_gets_the_error():
    async with chatting() as chat:
        result = chat.runner.run_streamed(Tools().agent(ValueError("Down")), "Hi", session_id="s")
        with pytest.raises(ValueError, match="Down"):
            [event async for event in result.stream_events()]


async def test_a_reader_can_cancel_after_a_step_and_a_later_run_goes_on():
    async with chatting() as chat:
        result = chat.runner.run_streamed(agent := Tools().agent(ECHO, DONE), "Hi", session_id="s")
        async for event in result.stream_events():
            if name_of(event) == "tool_output":
                await asyncio.sleep(0.01)
                result.cancel("after_turn")
        assert await chat.texts() == ["Hi", "Wait"]
        assert (await chat.run(agent)).final_output == "Done"


@pytest.mark.parametrize("how", ["stop", "cancel", "reset"])
async def test_the_events_end_when_the_run_is_ended(how, tmp_path):
    agent = Driver(None, Script(tmp_path)).agent
    async with chatting() as chat:
        result = chat.runner.run_streamed(agent, "story", session_id="s")
        await until(chat, lambda state: state.draft and state.draft.text)
        if how == "cancel":
            result.cancel()
        else:
            await (chat.session.cancel() if how == "stop" else chat.session.reset())
        [event async for event in result.stream_events()]
        assert (result.final_output, result.stopped) == (None, how != "cancel")
        state = await chat.state()
    assert state.status == "idle" and (how == "reset" or state.messages[-1].interrupted)


async def test_a_reply_that_was_cut_off_is_continued(tmp_path):
    async with chatting() as chat:
        running = asyncio.create_task(chat.run(Driver(None, Script(tmp_path)).agent, "story"))
        await until(chat, lambda state: state.draft and state.draft.text)
        await chat.session.cancel()
        with pytest.raises(RunStoppedError, match="'s' was stopped"):
            await running
        await chat.run(agent := Tools().agent(DONE))
        _, cut, request = seen_in(agent.model.last_call.input)
        assert cut[1].startswith("word0") and "Continue" in request[1]
        assert await chat.texts() == ["story", cut[1], "Done"]


async def test_stop_ends_a_workers_run_with_no_error(tmp_path):
    agent = Driver(None, Script(tmp_path)).agent

    async def work(turn):
        await chat.run(agent, (await turn.snapshot()).messages[-1].text)

    async with chatting(plugins=[Worker(work)]) as chat:
        await chat.session.send(Message.user("story"))
        await until(chat, lambda state: state.draft and state.draft.text)
        await chat.session.cancel()
        await chat.session.send(Message.user("Hi"))
        assert (await chat.session.answered()).answer == "You said Hi after 2 items."


async def test_a_caller_that_is_cancelled_ends_its_turn():
    async with chatting() as chat:
        running = asyncio.create_task(chat.run(Tools().agent([call("slow", "a")]), "Hi"))
        await until(chat, lambda s: [r for r in s.tool_calls.values() if r.status == "running"])
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert await chat.outcomes() == ["interrupted"]
        assert (await chat.state()).status == "idle"


async def test_what_guards_change_reaches_the_model_and_the_tools_in_the_same_run():
    tools = Tools()
    steps = [say("Is it hunter2?"), call("secret", "s")], [call("echo", "e", text="hunter2")]
    async with chatting(plugins=[Redactor()]) as chat:
        await chat.run(agent := tools.agent(*steps, DONE), "Not hunter2")
        assert agent.model.last_call.input == (await chat.items())[:-1]
    assert "hunter2" not in str([request.input for request in agent.model.calls])
    assert tools.runs == ["***"]


@pytest.mark.parametrize("step", [[say("Wait")], ECHO])
async def test_a_guard_that_refuses_a_reply_fails_the_run(step):
    class Censor(Plugin):
        @guard
        def refuse(self, session_id, message):
            if message.text == "Wait":
                raise RefusedError("Not that")

    async with chatting(plugins=[Censor()]) as chat:
        with pytest.raises(RefusedError, match="Not that"):
            await chat.run((tools := Tools()).agent(step), "Hi")
        assert await chat.texts() == ["Hi"] and not tools.runs
        assert (await chat.state()).usage.input_tokens == 10


async def test_calls_that_a_guard_changes_still_count_as_turns():
    steps = [[call("echo", id, text="hunter2")] for id in "abc"]
    async with chatting(plugins=[Redactor()]) as chat:
        with pytest.raises(agents.MaxTurnsExceeded):
            await chat.run(agent := Tools().agent(*steps), "Hi", max_turns=2)
    assert len(agent.model.calls) == 2


async def test_edits_branches_and_forks_reach_the_model():
    async def seen(session_id, text=None):
        await chat.runner.run(agent := Tools().agent(DONE), text, session_id=session_id)
        return [text for _, text in seen_in(agent.model.last_call.input)]

    async with chatting() as chat:
        await chat.run(Tools().agent([say("One")]), "Hi")
        ask, one = (await chat.state()).messages
        await chat.session.replace_message(ask.id, "Hey")
        await chat.session.rewind(ask.id)
        assert await seen("s") == ["Hey"]
        await chat.session.switch_to(one.id)
        await chat.session.add_message(Message.user("Also"))
        fork = await chat.session.fork("copy")
        assert await seen(fork.id, "More") == ["Hey", "One", "Also", "More"]


async def test_a_plain_session_and_a_live_one_take_turns():
    async with chatting() as chat:
        plain = StateBusSession(chat.session)
        await Runner.run(Tools().agent(ECHO, DONE), "One", session=plain)
        await chat.run(Tools().agent([say("Wait"), call("echo", "b", text="y")], DONE), "Two")
        result = await Runner.run(Tools().agent(DONE), "Three", session=plain)
        items = result.to_input_list()
        assert len(items) == 12 and await plain.get_items() == items
        assert [await plain.pop_item() for _ in items] == items[::-1]


@pytest.mark.parametrize(
    ("step", "options", "output"),
    [
        ([say('{"name":"Oslo"}')], {"output_type": City}, City(name="Oslo")),
        (ECHO, {"tool_use_behavior": "stop_on_first_tool"}, "Echo x"),
    ],
)
async def test_a_finished_conversation_gives_its_output_again(step, options, output):
    async with chatting() as chat:
        agent = Tools().agent(step, **options)
        assert (await chat.run(agent)).final_output is None
        await chat.run(agent, "Hi")
        result = await chat.run(agent)
        assert (result.final_output, result.last_agent) == (output, agent)
        assert result.to_input_list() == await chat.items()


async def test_each_of_the_apps_hooks_fires():
    names = {name for name in dir(agents.RunHooks) if name.startswith("on_")}
    fired, hooks = set(), agents.RunHooks()
    for name in names:
        setattr(hooks, name, lambda *args, name=name: asyncio.sleep(0, fired.add(name)))
    other = Tools().agent(ECHO, DONE, name="other")
    async with chatting() as chat:
        agent = Tools().agent([call("transfer_to_other", "h")], handoffs=[other])
        await chat.run(agent, "Hi", hooks=hooks)
    assert fired == names and len(names) == 7


async def test_what_cannot_be_done_is_refused_before_anything_is_stored():
    agent = Agent("Helper")
    async with chatting() as chat:
        for name in "session", "conversation_id", "previous_response_id":
            with pytest.raises(InvalidValueError, match=f"{name}: the history is in session 's'"):
                await chat.run(agent, "Hi", **{name: "other"})
        with pytest.raises(TypeError, match="max_turn"):
            await chat.run(agent, "Hi", max_turn=1)
        with pytest.raises(TypeError, match="expected RunHooks"):
            await chat.run(agent, "Hi", hooks=agents.AgentHooks())
        with pytest.raises(MisuseError, match="running event loop"):
            chat.runner.run_sync(agent, "Hi", session_id="s")
        with pytest.raises(InvalidValueError, match=r"expected agents\.Runner"):
            live(agent, chat.bus)
        assert not await chat.bus.sessions()


def test_a_missing_sdk_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "agents", None)
    with pytest.raises(SetupError, match="its `openai-agents` extra"):
        live(None, "chat.db")


def test_the_example_remembers(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "openai_agents_agent.py"
    for count in 1, 2:
        command = [sys.executable, example, "--store", tmp_path / "chat.db"]
        done = subprocess.run(command, input="Hi\n", capture_output=True, text=True, timeout=60)
        assert f"message {count}" in done.stdout and not done.stderr


async def test_an_empty_list_asks_the_model_as_it_does_in_the_sdk():
    async with chatting() as chat:
        assert (await chat.run(Tools().agent())).final_output is None
        for text in ("Welcome", "A second opinion"):
            assert (await chat.run(Tools().agent([say(text)]), [])).final_output == text
        assert await chat.texts() == ["Welcome", "A second opinion"]
