"""Whatever the history and the budget, a window is a valid request within that budget."""

import json
import os
import random
from contextlib import suppress

import anyio
import pytest

from statebus import (
    AppState,
    Block,
    ImageBlock,
    Message,
    MessageWindow,
    StateBus,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from statebus.errors import WindowTooSmallError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.attachments import PDF, PNG
from tests.formats.support import CHECKS
from tests.window.checker import check, check_requests, size_of_files


def words(rng):
    return rng.choice(["", " \n", "yes", "some words " * rng.randint(1, 12), "long " * 150])


def random_message(rng, state):
    roll, open_calls = rng.random(), [record.call for record in state.open_calls]
    if open_calls and roll < 0.55:
        answered = rng.sample(open_calls, rng.randint(1, min(3, len(open_calls))))
        contents = [words(rng), [TextBlock(words(rng)), ImageBlock("https://example.com/a.png")]]
        blocks = [Message.tool_result(c, rng.choice(contents)).content[0] for c in answered]
        blocks += [TextBlock(words(rng))] * (rng.random() < 0.2)
        rng.shuffle(blocks)
        return Message.user(blocks)
    if roll > 0.95:
        return Message.system(words(rng))
    if rng.random() < 0.45:
        return Message.user(words(rng))
    thinking = [ThinkingBlock(words(rng), "signed")] * (rng.random() < 0.4)
    calls = [ToolUseBlock("f", id=f"c{rng.randint(0, 2)}") for _ in range(rng.choice([0, 0, 1, 3]))]
    return Message.assistant([*thinking, TextBlock(words(rng)), *calls])


def provider_message(rng, state):
    """Something that only real traffic has. Its ids are new, or those of an earlier message."""
    new, old = f"n{state.seq}", f"n{state.seq - rng.randint(1, 4)}"
    answered = [record for record in state.tool_calls.values() if record.result]
    running = [record.call for record in answered if record.result.extra.get("status") == "running"]
    if (calls := running + [record.call for record in state.open_calls]) and rng.random() < 0.5:
        result = Message.tool_result(rng.choice(calls), words(rng)).content[0]
        status = rng.choice(["running", "running", "completed"])
        return Message.user(result.replace(extra={"status": status}))
    server = {"type": "server_tool_use", "id": f"srv{new}", "name": "code_execution", "input": {}}
    caller = {"type": "code_execution_20260120", "tool_id": f"srv{old}"}
    use = {"type": "tool_use", "id": new, "name": "f", "input": {}}
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "sig"}
    blocks = rng.choice(
        [
            [thinking, server],
            [server, use],
            [use | {"caller": caller}],
            [{"type": "code_execution_tool_result", "tool_use_id": f"srv{old}", "content": {}}],
            [
                {
                    "type": "compaction",
                    "content": words(rng) + ".",
                    "signature": rng.choice(["s", None]),
                }
            ],
            [thinking, use, {"type": "fallback"}, {"type": "text", "text": "So"}],
            [use | {"name": rng.choice(["", "a.b<|c|>", "x" * 200])}],
        ]
    )
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    settings = rng.choice([{"content": [removal]}, {"output_config": {"effort": "low"}}])
    kind = rng.choice(["shell_call", "computer_call", "program"])
    reasoning = {"type": "reasoning", "id": f"rs{new}", "summary": []}
    call = {"type": kind, "id": f"item{new}", "call_id": new + kind}
    output = {
        "type": f"{kind}_output",
        "id": f"out{new}",
        "call_id": old + kind,
        "output": words(rng),
    }
    return rng.choice(
        [
            Message.assistant([Block.from_dict(block) for block in blocks]),
            Message.assistant([Block.from_dict(block) for block in blocks]),
            anthropic.from_request([{"role": "system", **settings}])[0],
            openai_responses.from_request([reasoning, call])[0],
            openai_responses.from_request([output])[0],
            openai_responses.from_request([output])[0],
            Message.assistant(ToolUseBlock("f", id=new).with_arguments('{"a": ')),
            Message.user(ImageBlock(data=rng.choice([b"GIF89a", b"%PDF"]), media_type="image/png")),
        ]
    )


def random_change(rng, state, real_traffic):
    roll = rng.random()
    if real_traffic and roll < 0.55:
        state.add_message(provider_message(rng, state))
    elif roll < 0.9 or not state.messages:
        state.add_message(random_message(rng, state))
    elif roll < 0.95:
        state.pin_message(rng.choice(state.messages).id)
    elif roll < 0.96:
        places = [None, *(message.id for message in state.messages)]
        others = [id for place in places for id in state.alternatives(place) if id != place]
        state.switch_to(rng.choice(others or places[1:]))
    elif roll < 0.985:
        state.remove_message(rng.choice(state.messages).id)
    else:
        state.rewind(rng.choice(state.messages).id, drop=rng.random() < 0.5)


async def random_history(seed):
    rng = random.Random(seed)

    async def summarize(messages):
        check(messages)
        check_requests(messages)
        return "a summary"

    async with StateBus() as bus:
        session = bus.session("s")
        for _ in range(rng.randint(0, 30)):
            await session.update(lambda state: random_change(rng, state, seed >= 160))
            if rng.random() < 0.04:
                await session.compact(summarize, keep=rng.randint(0, 6), max_tokens=400)
        return await session.snapshot()


def try_budgets(state, budgets, **options):
    """Check the window at each budget, and return how many could be met."""
    met = 0
    for max_messages, max_tokens in budgets:
        try:
            window = MessageWindow(max_messages, max_tokens, **options).select(state)
        except WindowTooSmallError as error:
            assert error.excess > 0
        else:
            check(window, max_messages, max_tokens)
            met += 1
    return met


@pytest.mark.parametrize("batch", range(10))
def test_random_histories(batch):
    for seed in range(batch * 40, batch * 40 + 40):
        state = anyio.run(random_history, seed)
        before = state.evolve(lambda draft: None)
        budgets = [(count, None) for count in range(1, len(state.messages) + 6)]
        budgets += [(None, int(1.35**power)) for power in range(31)]
        budgets += [(3, 200), (6, 500), (None, None)]
        options = [{}, {"trim_by": 0.5}, {"max_images": 1}][seed % 3]
        assert try_budgets(state, budgets, **options) > 3, seed
        check_requests(MessageWindow().select(state))
        for max_messages, max_tokens in (3, None), (5, None), (8, None), (None, 300):
            with suppress(WindowTooSmallError):
                check_requests(MessageWindow(max_messages, max_tokens).select(state))
        assert state == before


FILES = [
    (PDF + bytes(3000), "a.pdf"),
    (PNG + bytes(2000), "a.png"),
    (b"a line of text\n" * 300, "a.txt"),
    (b"1,2\n" * 20, "a.csv"),
    (bytes(500), "a.zip"),
    (b"", "empty"),
]


def signed_reply(rng, state):
    """A reply of any provider, whose signatures all say OLD or NEW."""
    id, signature = f"g{state.seq}", "NEW" if state.variables.get("erased") else "OLD"
    thinking = [ThinkingBlock("Hm", signature)]
    reasoning = {
        "type": "reasoning",
        "id": f"rs{id}",
        "summary": [],
        "encrypted_content": signature,
    }
    item = {"type": "function_call", "id": id, "call_id": id, "name": "f", "arguments": "{}"}
    part = rng.choice([{"functionCall": {"name": "f", "id": id}}, {"text": "So"}])
    return rng.choice(
        [
            Message.assistant([*thinking, rng.choice([ToolUseBlock("f", id=id), "So"])]),
            openai_responses.from_request([reasoning, item])[0],
            gemini.from_request(
                [{"role": "model", "parts": [part | {"thoughtSignature": signature}]}]
            )[0],
        ]
    )


def change_with_files(rng, state, files, real_traffic):
    roll, some = rng.random(), rng.choices(files, k=rng.randint(1, 3))
    if roll < 0.2:
        calls = [record.call for record in state.open_calls]
        state.add_message(Message.tool_result(calls[0], some) if calls else Message.user(some))
    elif roll < 0.23:
        state.add_message(Message(rng.choice(["assistant", "system"]), some))
    elif roll < 0.4:
        state.add_message(signed_reply(rng, state))
    else:
        random_change(rng, state, real_traffic)


async def formats_that_take(session):
    """The formats for which the transcript is a valid request with no window."""
    messages, found = await session.load_attachments((await session.snapshot()).messages), set()
    for module, check_request in CHECKS.items():
        with suppress(AssertionError):
            check_request(module.to_request(messages))
            found.add(module)
    return found


async def check_windows(session, rng):
    state = await session.snapshot()
    for budget in (None, None), (4, None), (7, 4000), (None, 300), (None, 1500):
        max_bytes = rng.choice([0, 3000, 8000, None])
        with suppress(WindowTooSmallError):
            window = MessageWindow(*budget, max_bytes=max_bytes).select(state)
            check(window, *budget)
            assert max_bytes is None or size_of_files(window) <= max_bytes
            check_requests(await session.load_attachments(window))


async def play_with_files_and_erasure(seed):
    rng = random.Random(seed)

    async def summarize(messages):
        check(messages)
        check_requests(messages)
        return "a summary"

    async with StateBus() as bus:
        session = bus.session("s")
        files = [await session.attach(data, name=name) for data, name in FILES]
        files.append(ImageBlock(data=PNG + bytes(1000), media_type="image/png"))
        await session.add_message(Message.user("First", id="first"))
        # An erasure would otherwise take away the files that later messages use.
        await session.add_message(Message.user(files, id="keeps"))
        await session.remove_message("keeps")
        for _ in range(3):
            for _ in range(rng.randint(1, 7)):
                await session.update(lambda state: change_with_files(rng, state, files, seed % 2))
                if rng.random() < 0.05:
                    await session.compact(summarize, keep=rng.randint(0, 4), max_tokens=400)
            await check_windows(session, rng)
            before = await formats_that_take(session)
            messages = (await session.snapshot()).messages
            if ids := [message.id for message in messages if message.id != "first"]:
                await session.erase(rng.choice(ids))
            # A provider's summary, which an erasure removes, may have hidden an open call.
            if any(block.type == "compaction" for message in messages for block in message.content):
                continue
            assert await formats_that_take(session) >= before
        await session.erase("first")
        await session.set_variable("erased", True)
        for _ in range(3):
            await check_windows(session, rng)
            state = await session.snapshot()
            window = await session.load_attachments(MessageWindow().select(state))
            assert all("OLD" not in str(module.to_request(window)) for module in CHECKS)
            await session.update(lambda state: change_with_files(rng, state, files, seed % 2))


@pytest.mark.parametrize("seed", range(2000 if os.environ.get("STATEBUS_LONG") else 40))
def test_random_histories_with_files_and_erasure(seed):
    anyio.run(play_with_files_and_erasure, seed)


def sample_histories(samples):
    for folder, format in [
        ("anthropic", anthropic),
        ("openai-chat", openai_chat),
        ("openai-responses", openai_responses),
    ]:
        for path in sorted((samples / folder).iterdir()):
            text = path.read_text("utf-8")
            for document in text.splitlines() if path.suffix == ".jsonl" else [text]:
                yield format.from_request(json.loads(document))


def test_sample_conversations(samples):
    histories = list(sample_histories(samples))
    assert len(histories) > 30
    for messages in histories:
        state = AppState("s")
        for message in messages:
            state.add_message(message)
            check(MessageWindow(12, 3000).select(state), 12, 3000)
        budgets = [(count, None) for count in range(1, len(messages) + 1)]
        budgets += [(None, tokens) for tokens in range(1, state.token_count + 200, 197)]
        assert try_budgets(state, budgets)
        check_requests(MessageWindow(7).select(state))


def test_the_checker_rejects_what_providers_do():
    hello, call = Message.user("hi"), Message.assistant([ToolUseBlock("f", id="c")])
    result = Message.tool_result("c", "ok")
    check([hello, call, result])
    for window in (
        [call, result],
        [hello, call],
        [hello, result],
        [hello, call, Message.user("wait"), result],
        [Message.user(" ")],
    ):
        with pytest.raises(AssertionError):
            check(window)
