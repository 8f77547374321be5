"""After any message is erased, each request is valid and holds nothing that was made from it."""

import pytest

from statebus import Block, Message, MessageWindow, StateBus, ThinkingBlock, ToolUseBlock
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.support import FORMATS, valid
from tests.provider_rules import check_anthropic
from tests.window.checker import check

pytestmark = pytest.mark.anyio
THINKING = {"thinking": {"type": "enabled"}}


def claude(n):
    call = ToolUseBlock("f", {"a": f"text{n}."}, id=f"c{n}")
    return Message.assistant([ThinkingBlock("Hm", f"signed{n}."), call])


def gpt(n):
    reasoning = {
        "type": "reasoning",
        "id": f"rs{n}",
        "summary": [],
        "encrypted_content": f"signed{n}.",
    }
    call = {"type": "custom_tool_call", "id": f"ct{n}", "call_id": f"c{n}", "name": "f"}
    return openai_responses.from_request([reasoning, call | {"input": f"text{n}."}])[0]


def google(n):
    call = {"functionCall": {"id": f"c{n}", "name": "f", "args": {"a": f"text{n}."}}}
    parts = [call | {"thoughtSignature": f"signed{n}."}]
    return gemini.from_request([{"role": "model", "parts": parts}])[0]


def router(n):
    call = {"id": f"c{n}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    details = [{"type": "reasoning.encrypted", "data": f"signed{n}."}]
    reply = {"role": "assistant", "tool_calls": [call], "reasoning_details": details}
    return openai_chat.from_request([reply])[0]


def loop(reply):
    yield from (Message.system("text0."), Message.user("text1."))
    for n in 2, 4:
        yield from (reply(n), Message.tool_result(f"c{n}", f"text{n + 1}."))


async def erased(bus, messages, place):
    session, messages = bus.session("s"), list(messages)
    for message in messages:
        await session.add_message(message)
    await session.erase(messages[place].id)
    return session


@pytest.mark.parametrize("place", range(6))
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    ("reply", "home"),
    [(claude, anthropic), (gpt, openai_responses), (google, gemini), (router, openai_chat)],
)
async def test_any_message_of_an_unfinished_loop(reply, home, pinned, place):
    async with StateBus() as bus:
        session = await erased(bus, loop(reply), place)
        await session.pin_message((await session.snapshot()).messages[place].id, pinned)
        state = await session.snapshot()
    check(window := MessageWindow().select(state))
    for messages in window, state.messages:
        for module in FORMATS.values():
            is_lenient = reply is router and module is openai_chat
            request = module.to_request(messages) if is_lenient else valid(module, messages)
            assert f"text{place}." not in str(request) and "was erased.]" in str(request)
            signed = [n for n in (2, 4) if f"signed{n}." in str(request)]
            assert signed == [n for n in (2, 4) if n < place and module is home]
        if home is anthropic:
            check_anthropic(anthropic.to_request(messages) | THINKING)


async def test_the_message_that_ends_a_loop_stays_and_new_thinking_is_sent():
    async with StateBus() as bus:
        session = await erased(bus, loop(claude), 1)
        state = await session.snapshot()
        before = MessageWindow().select(state)
        check(small := MessageWindow(5).select(state), 5)
        assert small[-1] == before[-1] and "Continue" in before[-1].text
        later = [claude(6), Message.tool_result("c6", "ok")]
        for message in later:
            await session.add_message(message)
        assert MessageWindow().select(await session.snapshot()) == before + later


async def test_a_loop_without_thinking_goes_on_as_it_was():
    def plain(n):
        return Message.assistant(ToolUseBlock("f", id=f"c{n}"))

    async with StateBus() as bus:
        state = await (await erased(bus, loop(plain), 1)).snapshot()
    assert MessageWindow().select(state)[2:] == list(state.messages)[2:]


def said(*blocks):
    return Message.assistant([Block.from_dict(block) for block in blocks])


HOSTED = {
    anthropic: [
        said({"type": "server_tool_use", "id": "half", "name": "web_search", "input": {}}),
        said({"type": "web_search_tool_result", "tool_use_id": "half", "content": []}),
    ],
    openai_responses: openai_responses.from_request(
        [{"type": kind, "call_id": "half"} for kind in ("shell_call", "shell_call_output")]
    ),
    gemini: [
        gemini.from_request([{"role": "model", "parts": [{field: {"id": "half"}}]}])[0]
        for field in ("executableCode", "codeExecutionResult")
    ],
}


@pytest.mark.parametrize("place", [1, 2])
@pytest.mark.parametrize("module", HOSTED)
async def test_half_of_a_providers_own_tool_takes_the_other_half_with_it(module, place):
    async with StateBus() as bus:
        session = await erased(bus, [Message.user("Hi"), *HOSTED[module]], place)
        state = await session.snapshot()
    for messages in MessageWindow().select(state), state.messages:
        assert "half" not in str(valid(module, messages))


@pytest.mark.parametrize("place", [0, 1])
async def test_a_providers_summary_gives_way_to_the_transcript(place):
    summary = said({"type": "compaction", "content": "Summed up", "signature": "s"})
    async with StateBus() as bus:
        session = await erased(bus, [Message.user("Hi"), summary, Message.user("So")], place)
        state = await session.snapshot()
    for messages in MessageWindow().select(state), state.messages:
        for module in FORMATS.values():
            request = str(valid(module, messages))
            assert "Summed up" not in request and ("Hi" in request) == bool(place)
