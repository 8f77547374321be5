"""Usage in the shapes that providers and frameworks report it."""

from types import SimpleNamespace

import pytest
from google.genai.types import GenerateContentResponseUsageMetadata
from openai.types.responses.response_usage import InputTokensDetails, OutputTokensDetails

from statebus import Usage
from statebus.errors import InvalidValueError
from statebus.formats import openai_chat
from tests.formats.streams import chat_reply, recorded

#: Every shape below reports this: 100 in, of which 80 were cached, and 50 out, 30 of them thought.
SPENT = Usage(100, 50, cache_read_tokens=80, reasoning_tokens=30)
CHAT = {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150}
THOUGHT = {"completion_tokens_details": {"reasoning_tokens": 30}}
CACHED = {"prompt_tokens_details": {"cached_tokens": 80}}
PLAIN = {"input_tokens": 100, "output_tokens": 50}
GEMINI = {"promptTokenCount": 90, "toolUsePromptTokenCount": 10, "cachedContentTokenCount": 80}
GEMINI |= {"candidatesTokenCount": 20, "thoughtsTokenCount": 30}
SHAPES = {
    "our own": SPENT.to_dict(),
    "OpenAI": CHAT | THOUGHT | CACHED,
    "Anthropic": {"input_tokens": 20, "cache_read_input_tokens": 80, "output_tokens": 50}
    | {"output_tokens_details": {"thinking_tokens": 30}, "cache_creation": {"ephemeral": 0}},
    "LiteLLM": CHAT | THOUGHT | CACHED | {"cache_read_input_tokens": 80},
    "DeepSeek": CHAT | THOUGHT | {"prompt_cache_hit_tokens": 80, "prompt_cache_miss_tokens": 20},
    "Mistral": CHAT | THOUGHT | {"num_cached_tokens": 80},
    "xAI": CHAT | THOUGHT | CACHED | {"completion_tokens": 20},
    "reasoning only in the total": CHAT | CACHED | {"completion_tokens": 20},
    "cache beside the prompt": CHAT | THOUGHT | CACHED | {"prompt_tokens": 20},
    "Gemini": GEMINI,
    "Gemini's SDK": GenerateContentResponseUsageMetadata(**GEMINI, total_token_count=150),
    "LangChain": PLAIN
    | {"input_token_details": {"cache_read": 80}, "output_token_details": {"reasoning": 30}},
    "Pydantic AI": SimpleNamespace(**PLAIN, cache_read_tokens=80, details={"reasoning_tokens": 30}),
    "Codex": PLAIN | {"cached_input_tokens": 80, "reasoning_output_tokens": 30},
    "Vercel": {
        "inputTokens": 100,
        "outputTokens": 50,
        "cachedInputTokens": 80,
        "reasoningTokens": 30,
    },
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_each_shape_gives_the_same_counts(shape):
    assert Usage.from_provider(shape) == SPENT


def test_the_agents_sdks_own_class_gives_them_too():
    agents = pytest.importorskip("agents", reason="needs the extra openai-agents")
    usage = agents.Usage(
        **PLAIN,
        input_tokens_details=InputTokensDetails(cached_tokens=80, cache_write_tokens=0),
        output_tokens_details=OutputTokensDetails(reasoning_tokens=30),
    )
    assert Usage.from_provider(usage) == SPENT


def test_bedrock_and_ollama_are_counted():
    bedrock = {"inputTokens": 5, "outputTokens": 1, "totalTokens": 96}
    bedrock |= {"cacheReadInputTokens": 80, "cacheWriteInputTokens": 10}
    assert Usage.from_provider(bedrock) == Usage(95, 1, cache_read_tokens=80, cache_write_tokens=10)
    assert Usage.from_provider({"prompt_eval_count": 5, "eval_count": 7}) == Usage(5, 7)


@pytest.mark.parametrize(
    "usage", [Usage(1, 2, cache_write_tokens=9, reasoning_tokens=7), Usage(reasoning_tokens=1)]
)
def test_our_own_dict_comes_back_whatever_it_holds(usage):
    assert Usage.from_provider(usage.to_dict()) == usage


@pytest.mark.parametrize(
    "kinds",
    [
        ["compaction"],
        ["compaction", "message"],
        ["message", "advisor_message"],
        ["message", "fallback_message"],
    ],
)
def test_anthropics_other_iterations_are_spent_too(kinds):
    iterations = [PLAIN | {"type": kind} for kind in kinds]
    assert Usage.from_provider(PLAIN | {"iterations": iterations}) == Usage(200, 100)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (PLAIN | {"tokens_from_cache": 80}, "'tokens_from_cache' is not a count"),
        (PLAIN | {"details": {"thinkingUnits": 3}}, "'thinking_units' is not a count"),
        ({"total_tokens": 5}, "no input or output"),
        (PLAIN | {"cached_tokens": "80"}, "cached_tokens"),
    ],
)
def test_what_cannot_be_counted_is_refused(shape, cause):
    with pytest.raises(InvalidValueError, match=cause):
        Usage.from_provider(shape)


@pytest.mark.anyio
async def test_a_stream_whose_usage_is_refused_keeps_its_reply(caplog):
    events = chat_reply("Hello")
    events[-1]["usage"]["tokens_from_cache"] = 3
    message, _ = await recorded(openai_chat, events)
    assert (message.text, message.usage, message.interrupted) == ("Hello", None, False)
    assert "'tokens_from_cache' is not a count" in caplog.text
