import anyio
import pytest

from statebus import Message, MessageWindow, ToolUseBlock, Usage, estimate_tokens
from statebus.errors import InvalidValueError
from statebus.events import Compacted
from statebus.plugins import AutoCompact
from tests.plugins.support import running

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def chat(bus, count, size, name="a", **options):
    session = bus.session(name)
    for _ in range(count):
        n = len((await session.snapshot()).messages)
        role = "assistant" if n % 2 else "user"
        await session.add_message(Message(role, f"m{n} ".ljust(size, "x"), **options))
        await bus.drain()
    return await session.snapshot()


async def compactions(bus):
    return sum(isinstance(event, Compacted) for event in await bus.session("a").history())


async def test_it_compacts_at_the_threshold_and_not_before(target):
    plugin = AutoCompact(lambda messages: f"{len(messages)} messages", threshold=1000, keep=2)
    async with running(target, plugin) as bus:
        assert (await chat(bus, 9, 100)).summary is None
        state = await chat(bus, 1, 100)
        assert (state.summary.text, len(state.messages)) == ("8 messages", 10)
        assert state.uncompacted_tokens == 210
        assert (await chat(bus, 7, 100)).summary == state.summary
        assert (await chat(bus, 1, 100)).summary != state.summary


async def test_a_reported_context_size_counts_too(target):
    async with running(target, AutoCompact(threshold=1000, keep=2)) as bus:
        await chat(bus, 5, 10)
        assert (await chat(bus, 1, 10, usage=Usage(1000, 1))).summary is not None
        # The prompt and the tools alone are over the threshold, which no summary mends.
        await chat(bus, 8, 10, usage=Usage(1000, 1))
        assert await compactions(bus) == 1


@pytest.mark.parametrize("text", ["word ", "猫"])
async def test_the_default_summary_stays_small_and_keeps_the_task_and_the_latest(text):
    plugin = AutoCompact(threshold=4000, keep=4)
    async with running(None, plugin, count_tokens=estimate_tokens) as bus:
        session = bus.session("a")
        await session.add_message(Message.user("Book a flight to Oslo"))
        for n in range(150):
            call = ToolUseBlock("search", {"page": n})
            await session.add_message(Message.assistant([call]))
            await session.add_message(Message.tool_result(call, text * 200))
            await bus.drain()
            assert (await session.snapshot()).uncompacted_tokens < 4000
        state = await session.snapshot()
        assert await compactions(bus) > 3
    assert "user: Book a flight to Oslo" in state.summary.text
    assert 'search {"page":1' in state.summary.text.rpartition("[...]")[2]
    assert estimate_tokens(state.summary) < 800
    assert MessageWindow(max_messages=None).select(state)[0].text == state.summary.text


async def hang(messages):
    await anyio.sleep_forever()


@pytest.mark.parametrize("summarize", [lambda _: 1 / 0, lambda _: "", hang])
async def test_excerpts_stand_in_for_a_summariser_that_fails(summarize, caplog):
    async with running(None, AutoCompact(summarize, threshold=400, keep=2, timeout=0.05)) as bus:
        state = await chat(bus, 4, 100)
    assert "user: m0" in state.summary.text
    assert caplog.messages == ["the summariser failed on 'a'; using excerpts"]


async def test_a_kept_part_over_the_threshold_causes_no_thrashing_across_restarts(target):
    calls = []
    for _ in range(20):
        plugin = AutoCompact(lambda m: calls.append(m) or "short", threshold=100, keep=10)
        async with running(target, plugin) as bus:
            await chat(bus, 2, 100)
    assert 3 <= len(calls) <= 6


async def test_a_long_system_prompt_neither_causes_thrashing_nor_stops_compaction():
    async with running(None, AutoCompact(lambda _: "short", threshold=1000, keep=2)) as bus:
        await bus.session("a").add_message(Message.system("x" * 2000))
        await chat(bus, 40, 10)
        assert 1 <= (count := await compactions(bus)) <= 5
        await chat(bus, 10, 100)
        assert await compactions(bus) > count


async def test_a_huge_message_is_compacted_as_soon_as_it_is_old_enough():
    async with running(None, AutoCompact(lambda _: "short", threshold=1000, keep=2)) as bus:
        await chat(bus, 4, 10)
        await chat(bus, 1, 50_000)
        assert (await chat(bus, 3, 10)).uncompacted_tokens == 25


async def test_a_slow_summariser_holds_up_no_other_session_and_no_write(target):
    release = anyio.Event()

    async def summarize(messages):
        if messages[0].text.startswith("slow"):
            await release.wait()
        return "short"

    async with running(target, AutoCompact(summarize, threshold=10, keep=0)) as bus:
        for name in "slow", "slow", "quick":
            await bus.session(name).add_message(Message.user(name * 5))
        with anyio.fail_after(30):
            async with bus.session("quick").watch(lambda state: state.summary) as summaries:
                while await anext(summaries) is None:
                    pass
        assert (await bus.session("slow").snapshot()).summary is None
        release.set()


@pytest.mark.parametrize(
    "bad", [{"threshold": 0}, {"keep": -1}, {"max_tokens": "9"}, {"timeout": 0}, {"summarize": 9}]
)
def test_bad_arguments_are_refused_at_once(bad):
    with pytest.raises(InvalidValueError, match=next(iter(bad))):
        AutoCompact(**bad)


@pytest.mark.parametrize("is_made_again", [False, True])
async def test_a_session_that_is_deleted_meanwhile_is_no_failure(target, caplog, is_made_again):
    async def summarize(messages):
        await other.session("a").delete()
        for text in ["new"] * 3 * is_made_again:
            await other.session("a").add_message(Message.user(text))
        await bus.session("a").record_usage(Usage(1, 1))

    plugin = AutoCompact(summarize, threshold=300, keep=1)
    async with running(target, plugin) as bus, running(target) as other:
        state = await chat(bus, 3, 100)
    assert (len(state.messages), state.summary, caplog.records) == (3 * is_made_again, None, [])
