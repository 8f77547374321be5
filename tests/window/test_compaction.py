import anyio
import pytest

from statebus import (
    Message,
    MessageWindow,
    StateBus,
    ThinkingBlock,
    ToolUseBlock,
    Usage,
    estimate_tokens,
)
from statebus.errors import CompactionError
from tests.window.checker import check

pytestmark = pytest.mark.anyio


async def talk(session, turns, first=0):
    async with session.transaction() as state:
        for n in range(first, first + turns):
            state.add_message(Message.user(f"question {n} " * 10, id=f"u{n}"))
            state.add_message(Message.assistant(f"answer {n} " * 10, id=f"a{n}"))
    return session


async def window_of(session):
    window = MessageWindow(None, None).select(await session.snapshot())
    check(window)
    return [message.text if message.source.kind == "summary" else message.id for message in window]


def listing(messages):
    return " ".join(m.text if m.source.kind == "summary" else m.id for m in messages)


async def test_the_summary_leads_the_window_and_the_transcript_stays_whole(bus, target):
    session = bus.session("s")
    await session.add_message(Message.system("Be brief", id="prompt"))
    await talk(session, 4)
    await session.pin_message("u0")
    before = await session.snapshot()
    summary = await session.compact(listing, keep=3)
    async with StateBus(target) as reopened:
        state = await reopened.session("s").snapshot()
    assert await window_of(session) == ["prompt", "u0 a0 u1 a1", "u0", "u2", "a2", "u3", "a3"]
    assert (state.summary, state.messages) == (summary, before.messages)
    assert state.uncompacted_tokens == sum(map(estimate_tokens, [summary, *state.messages[5:]]))


async def test_a_later_compaction_builds_on_the_summary(bus):
    session = await talk(bus.session("s"), 2)
    await session.compact(listing, keep=2)
    assert await session.compact(listing, keep=2) is None
    await talk(session, 1, first=2)
    await session.compact(listing, keep=0)
    assert await window_of(session) == ["u0 a0 u1 a1 u2 a2"]


async def fails(messages):
    raise ValueError("no model")


async def hangs(messages):
    await anyio.sleep_forever()


@pytest.mark.parametrize(
    ("summarize", "error", "complaint"),
    [
        (fails, ValueError, "no model"),
        (hangs, CompactionError, "took over"),
        (lambda messages: None, CompactionError, "returned None"),
        (lambda messages: " ", CompactionError, "not a summary"),
    ],
)
@pytest.mark.embedded
async def test_a_summariser_that_gives_nothing_changes_nothing(bus, summarize, error, complaint):
    session = await talk(bus.session("s"), 3)
    before = await session.snapshot()
    with pytest.raises(error, match=complaint):
        await session.compact(summarize, keep=2, timeout=0.05 if summarize is hangs else 60)
    assert await session.snapshot() == before


async def test_a_message_added_while_it_runs_is_kept(bus):
    session = await talk(bus.session("s"), 2)

    async def summarize(messages):
        await session.add_message(Message.user("meanwhile", id="new"))
        return "summary"

    await session.compact(summarize, keep=0)
    assert await window_of(session) == ["summary", "new"]


@pytest.mark.parametrize(
    "change",
    [
        lambda session: session.reset(),
        lambda session: session.rewind("a1"),
        lambda session: session.replace_message("u0", "redacted"),
        lambda session: session.delete(),
    ],
    ids=["reset", "rewind", "edit", "delete"],
)
@pytest.mark.embedded
async def test_a_change_to_the_past_while_it_runs_discards_the_summary(bus, change):
    session = await talk(bus.session("s"), 3)

    async def summarize(messages):
        await change(session)
        await talk(session, 1, first=2)
        return "stale"

    assert await session.compact(summarize, keep=0) is None
    assert (await session.snapshot()).summary is None


@pytest.mark.embedded
async def test_a_history_far_past_the_summarisers_limit_still_compacts(bus):
    session = await talk(bus.session("s"), 40)
    await session.add_message(Message.user("enormous " * 5000, id="big"))
    limit, seen = (await session.snapshot(seq=80)).token_count // 3, []

    def summarize(messages):
        check(messages, max_tokens=limit)
        seen.extend(message.id for message in messages if message.source.kind != "summary")
        return Message.assistant("so far", usage=Usage(10, 1))

    await session.compact(summarize, keep=0, max_tokens=limit)
    state = await session.snapshot()
    assert seen == [message.id for message in state.messages]
    assert state.usage.input_tokens >= 40
    assert await window_of(session) == ["so far"]


@pytest.mark.embedded
async def test_a_call_that_still_waits_for_its_result_is_not_summarised(bus):
    session = await talk(bus.session("s"), 8)
    await session.add_message(Message.assistant([ToolUseBlock("f", id="c")], id="call"))
    await session.compact(lambda messages: "summary", keep=0)
    await session.add_message(Message.tool_result("c", "ok", id="result"))
    assert (await window_of(session))[-2:] == ["call", "result"]


async def test_rewinding_past_a_compaction_restores_the_earlier_window(bus):
    session = await talk(bus.session("s"), 3)
    earlier = await window_of(session)
    await session.compact(lambda messages: "summary", keep=2)
    await talk(session, 2, first=3)
    await session.rewind("a3")
    assert await window_of(session) == ["summary", "u2", "a2", "u3", "a3"]
    await session.rewind("a2")
    assert await window_of(session) == earlier


@pytest.mark.embedded
async def test_the_file_cache_is_cleared_but_for_the_reserved_paths(bus, tmp_path):
    session = await talk(bus.session("s"), 2)
    await session.set_tool_context(cwd=tmp_path)
    for name in ("kept.txt", "dropped.txt"):
        (tmp_path / name).write_text(name)
        await session.read_file(name)
    await session.compact(listing, keep=2, keep_files=["kept.txt"])
    assert await session.cached_files() == [str(tmp_path / "kept.txt")]


@pytest.mark.embedded
async def test_an_old_open_call_blocks_nothing_and_returns_with_its_result(bus):
    session = await talk(bus.session("s"), 1)
    async with session.turn() as turn:
        await turn.add_message(Message.assistant([ToolUseBlock("f", id="c")], id="call"))
        await turn.submit_tool((await turn.snapshot()).pending_calls[0])
    await talk(session, 3, first=1)
    await session.compact(lambda messages: "summary", keep=2)
    assert await window_of(session) == ["summary", "u3", "a3"]
    await session.add_message(Message.tool_result("c", "at last", id="result"))
    assert await window_of(session) == ["summary", "call", "result", "u3", "a3"]


@pytest.mark.embedded
async def test_compacting_in_a_tool_loop_keeps_the_step_with_its_thinking(bus):
    session = await talk(bus.session("s"), 1)
    await session.add_message(Message.user("Go"))
    for n in range(8):
        blocks = [ThinkingBlock("plan", "signed")] * (n == 0) + [ToolUseBlock("f", id="c")]
        await session.add_message(Message.assistant(blocks, id=f"step{n}"))
        await session.add_message(Message.tool_result("c", "ok", id=f"r{n}"))
    await session.compact(lambda messages: "summary", keep=2)
    assert await window_of(session) == ["summary", "step0", "r0", "step7", "r7"]


@pytest.mark.embedded
async def test_a_summary_too_long_for_the_window_is_shortened_there(bus):
    session = await talk(bus.session("s"), 3)
    await session.compact(lambda messages: "word " * 9000, keep=2)
    window = MessageWindow(max_tokens=500).select(await session.snapshot())
    check(window, max_tokens=500)
    assert "characters left out" in window[0].text and window[-1].id == "a2"
