import signal

import anyio
import pytest

from statebus import Message, StateBus
from statebus.cli._demo import _agent as agent
from statebus.cli._demo._script import STORY
from statebus.plugins import JsonlSink
from tests.web.inspector.support import HOLDS_STORY, running, state_where
from tests.web.support import events, http

pytestmark = pytest.mark.anyio

WEB = ["starlette", "uvicorn"]


@pytest.fixture
def anyio_backend(setup):
    return "asyncio"


@pytest.fixture
async def stored(tmp_path):
    """A bus on the demo's default file."""
    async with StateBus(tmp_path / "statebus-demo.db") as bus:
        yield bus


def outcomes(state):
    return [(record.call.name, record.outcome) for record in state.tool_calls.values()]


async def test_once_plays_a_whole_exchange_with_no_web_extra_and_then_goes_on(tmp_path):
    with running(tmp_path, "demo", "--once", without=WEB) as first:
        assert await first.status() == 0, first.output
    async with StateBus(tmp_path / "statebus-demo.db") as bus:
        state, log = await bus.session("demo").snapshot(), await bus.session("demo").history()
    assert [outcome for _, outcome in outcomes(state)] == [*["success"] * 2, "timeout", "success"]
    steps = [event.type for event in log if event.type in ("tool_started", "tool_executed")]
    assert steps[:2] == ["tool_started"] * 2
    for text in ("scripted model", "approval is scripted", f"{state.token_count} tokens in all"):
        assert text in first.output
    assert await JsonlSink(tmp_path / "statebus-demo-logs").read("demo") == log
    assert "turn_ended" in (tmp_path / "statebus-demo-logs" / "events.log").read_text()

    with running(tmp_path, "demo", without=WEB) as second:
        await second.prints("day in Oslo")
        assert await second.stop(signal.SIGINT) < 4.5
    assert second.process.returncode == 130 and "Traceback" not in second.output
    for text in ("needs the web extra", f"with {len(state.messages)} messages"):
        assert text in second.output


async def test_it_finishes_the_exchange_after_kills_in_a_tool_and_at_an_approval(tmp_path, stored):
    session = stored.session("demo")
    with running(tmp_path, "demo", "--once") as in_tool, anyio.fail_after(60):
        await state_where(session, lambda state: len(state.tasks) == 3)
        await in_tool.stop(signal.SIGKILL)
    with running(tmp_path, "demo", "--port", 0) as asking:
        await asking.prints("Approve or deny it at http://127.0.0.1")
        await asking.stop(signal.SIGKILL)
    assert "cut off by a crash" in asking.output
    with running(tmp_path, "demo", "--once") as last:
        assert await last.status() == 0, last.output
    state = await session.snapshot()
    assert outcomes(state)[2:] == [("check_trams", "unknown"), ("book_table", "success")]
    assert state.current_turn == 1 and "Here is your day" in state.messages[-1].text


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_in_mid_reply_ends_it_quietly_and_keeps_the_text(tmp_path, stored, how):
    await stored.session("theirs").add_message(Message.user("Not the demo's"))
    (tmp_path / "hold").touch()
    with running(tmp_path, "demo", "--port", 0, prelude=HOLDS_STORY) as command:
        base, _, token = (await command.url()).partition("/?token=")
        async with http(f"{base}/api", params={"token": token}) as client, events(client) as stream:
            for session_id, status in {"theirs": 403, "s": 202}.items():
                sent = await client.post(f"/sessions/{session_id}/messages", json={"text": "story"})
                assert sent.status_code == status
            seen = (await stream.through(type="reply_delta"))[-1]["text"]
            assert await command.stop(how) < 4.5
    assert command.process.returncode == 0
    assert "Traceback" not in command.output and "statebus:" not in command.output
    state = await stored.session("s").snapshot()
    assert state.messages[-1].interrupted and state.messages[-1].text.startswith(seen)
    assert state.turn_id is None and (await stored.session("demo").snapshot()).turn_id is None


async def test_it_finishes_a_killed_answer_by_itself_and_not_a_stopped_one(tmp_path, stored):
    killed, stopped, theirs = map(stored.session, ("killed", "stopped", "theirs"))
    for session in (killed, stopped):
        await session.set_metadata(**{agent.MARK: True})
    for session in (killed, stopped, theirs):
        await session.send(Message.user("Tell me a story"))
    with anyio.fail_after(55):
        (tmp_path / "hold").touch()
        with running(tmp_path, "demo", "--port", 0, prelude=HOLDS_STORY) as first:
            await state_where(stopped, lambda state: state.draft and state.draft.text)
            await stopped.cancel()
            await state_where(killed, lambda state: state.draft and state.draft.text)
            await first.stop(signal.SIGKILL)
        with running(tmp_path, "demo", "--port", 0) as second:
            _, cut, rest = (await killed.answered()).messages
            _, kept = (await stopped.answered()).messages
    assert (cut.interrupted, rest.interrupted, cut.text + rest.text) == (True, False, STORY)
    assert kept.interrupted and len((await theirs.snapshot()).inbox) == 1
    assert "Traceback" not in second.output and "statebus:" not in second.output


async def test_a_stopped_opening_reply_is_followed_by_a_new_question(tmp_path, stored):
    session = stored.session("demo")
    with running(tmp_path, "demo", "--once") as first, anyio.fail_after(30):
        await state_where(session, lambda state: state.draft)
        await session.cancel()
        assert await first.status() == 0, first.output
    stopped = (await session.snapshot()).messages
    with running(tmp_path, "demo", "--once"), anyio.fail_after(30):
        state = await state_where(session, lambda state: len(state.messages) > len(stopped))
    assert "day in Oslo" in state.messages[len(stopped)].text


@pytest.mark.parametrize("cuts", [[4], [4, 30, 31], [len(STORY)], [STORY.index("\n") + 2]])
async def test_the_script_continues_from_every_cut(cuts, monkeypatch):
    monkeypatch.setattr(agent, "_SECONDS_A_WORD", 0)
    async with StateBus() as bus, bus.session("s").turn() as turn:
        await turn.add_message(Message.user("story"))
        for start, end in zip([0, *cuts], cuts, strict=False):
            await turn.add_message(Message.assistant(STORY[start:end], interrupted=True))
        await agent.answer(turn)
        assert "".join(message.text for message in (await turn.snapshot()).messages[1:]) == STORY


async def test_it_leaves_a_session_of_the_same_name_alone(tmp_path):
    async with StateBus(tmp_path / "mine.db") as bus:
        await bus.session("demo").add_message(Message.user("Mine"))
        with running(tmp_path, "demo", "--once", STATEBUS_STORE="mine.db") as command:
            assert await command.status() == 1
        assert "a session 'demo' of its own" in command.output
        assert (await bus.session("demo").snapshot()).seq == 1


@pytest.mark.parametrize(
    ("questions", "answer"),
    [
        (["Hi there"], "I am a scripted model"),
        (["what's (1 + 2) * -4.5?"], "is -13.5"),
        (["What is 6 * 7"], "is 42"),
        (["1,000 + 2,500"], "is 3500."),
        (["So, 1,234,567.5 - .5, please"], "is 1234567."),
        (["1e3 + 1"], "is 1001."),
        (["1,5 + 2"], "only numbers"),
        (["2^3 + 1"], "only numbers"),
        (["1" * 5000], "I am a script"),
        (["1/0"], "failed (ZeroDivisionError"),
        (["1 + 9**9**9"], "only numbers"),
        (["weather in New York?"], "in New York"),
        (["weather in paris"], "in Paris"),
        (["My name is Ada", "remember that I like otters", "what is my name?"], "Ada\n- I like"),
        (["Why is the sky blue?"], "no answer to “Why is the sky blue?”"),
        (["(" * 100_000], "I am a script"),
    ],
    ids=lambda value: value[0][:20] if isinstance(value, list) else "",
)
async def test_the_script_answers_whatever_is_typed(questions, answer, monkeypatch):
    monkeypatch.setattr(agent, "_SECONDS_A_WORD", 0)
    async with StateBus() as bus:
        for question in questions:
            async with bus.session("s").turn() as turn:
                await turn.add_message(Message.user(question))
                await agent.answer(turn)
        assert answer in (await bus.session("s").snapshot()).messages[-1].text


async def answer_to(question):
    async with StateBus() as bus:
        async with bus.session("s").turn() as turn:
            await turn.add_message(Message.user(question))
            await agent.answer(turn)
        return (await bus.session("s").snapshot()).messages[-1].text


SUMS = {
    "What is 1,000 + 2,500?": "3500",
    "−5 + 3": "-2",
    "1 + 2 x 3": "7",
    "1 + 2 × 3 ÷ 4 =": "2.5",
    "Hi, what’s 10 - 2 times 3? Thanks!": "4",
    "7 plus 007": "14",
    "17 % 5": "2",
    "0.1 + 0.2 - 0.3": "0",
    "1,234,567,890,123.5 + 1": "1234567890124.5",
    "9007199254740993 / 1": "9007199254740993",
    "1 / 3 * 3": "1",
    "2 / 3": "about 0.6666666666667",
}
NOT_PLAIN_SUMS = [
    *("1 + 2 million", "1 + 2k", "half of 10 + 2", "1/2 of 10", "sqrt(4 + 5)", "1 + 3²", "3 + 4!"),
    *("1'000 + 2", "1 000 + 2", "1.000,5 + 1", "0,500 + 1", "1,0000 + 1", "1 1/2 + 2", "½ + 1 + 1"),
    *("100 - 10% - 5", "200 + 10%", "10:30 + 5", "2(3 + 4)", "0x10 + 1", "7 // 2", "1 + 2 # 3"),
    *("1e999999999 + 1", "1 + 1" + " " * 2000 + "+ 1"),
]


async def test_a_sum_gets_the_right_answer_or_none(monkeypatch):
    monkeypatch.setattr(agent, "_SECONDS_A_WORD", 0)
    for question, value in SUMS.items():
        assert (await answer_to(question)).endswith(f"` is {value}."), question
    for question in NOT_PLAIN_SUMS:
        assert (await answer_to(question)).startswith("I cannot work that out"), question
