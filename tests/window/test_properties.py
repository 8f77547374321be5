"""Whatever the history and the budget, a window is a valid request within that budget."""

import json
import random

import anyio
import pytest

from statebus import (
    AppState,
    ImageBlock,
    Message,
    MessageWindow,
    StateBus,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)
from statebus.errors import WindowTooSmallError
from statebus.formats import anthropic, openai_chat, openai_responses
from tests.window.checker import check, check_requests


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


def random_change(rng, state):
    roll = rng.random()
    if roll < 0.9 or not state.messages:
        state.add_message(random_message(rng, state))
    elif roll < 0.95:
        state.pin_message(rng.choice(state.messages).id)
    elif roll < 0.99:
        state.remove_message(rng.choice(state.messages).id)
    else:
        state.rewind(rng.choice(state.messages).id, drop=rng.random() < 0.5)


async def random_history(seed):
    rng = random.Random(seed)

    async def summarize(messages):
        check(messages)
        return "a summary"

    async with StateBus() as bus:
        session = bus.session("s")
        for _ in range(rng.randint(0, 30)):
            await session.update(lambda state: random_change(rng, state))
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


@pytest.mark.parametrize("batch", range(4))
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
        assert state == before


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
