import argparse
import base64
import fractions
import inspect
import json
from pathlib import Path

import pytest

from statebus import (
    AppState,
    FileBlock,
    ImageBlock,
    Message,
    OpaqueBlock,
    ThinkingBlock,
    ToolUseBlock,
    count_with,
    estimate_tokens,
)
from statebus.errors import InvalidValueError

RANKS = Path(__file__).parent / "node_modules/js-tiktoken/dist/ranks/o200k_base.js"
CHINESE = (
    "你好，我想把明天下午从北京飞往上海的航班改到后天早上。请问还有靠窗的座位吗？"
    "如果需要补差价，请直接从我的信用卡扣除，并把新的行程单发到我的邮箱。"
    "另外，我们公司正在评估几种不同的数据库，希望系统在断电以后也不会丢失已经确认的记录。"
)


@pytest.fixture(scope="module")
def o200k():
    if not RANKS.exists():
        pytest.skip("needs the o200k_base vocabulary: run `npm install` in tests/window")
    import tiktoken

    source = RANKS.read_text()
    vocabulary = json.loads(source[source.index("{") : source.rindex("}") + 1])
    ranks = {}
    for line in vocabulary["bpe_ranks"].splitlines():
        _, first, *tokens = line.split(" ")
        ranks |= {base64.b64decode(token): rank for rank, token in enumerate(tokens, int(first))}
    return tiktoken.Encoding(
        "o200k_base", pat_str=vocabulary["pat_str"], mergeable_ranks=ranks, special_tokens={}
    )


def test_the_estimate_is_near_o200k_on_prose_chinese_json_and_code(o200k, samples):
    lines = (samples / "openai-chat/taubench-20.jsonl").read_text("utf-8").splitlines()
    messages = [message for line in lines for message in json.loads(line)["messages"]]
    by_role = {
        role: [message["content"] or "" for message in messages if message["role"] == role]
        for role in ("system", "user", "assistant", "tool")
    }
    data = [json.loads(text) for text in by_role["tool"] if text.startswith("{")]
    texts = {role: " ".join(parts) for role, parts in by_role.items()} | {
        "chinese": CHINESE,
        "compact json": json.dumps(data, separators=(",", ":")),
        "indented json": json.dumps(data, indent=4),
        "argparse": inspect.getsource(argparse),
        "fractions": inspect.getsource(fractions),
    }
    ratios = {
        name: estimate_tokens(Message.user(text)) / len(o200k.encode(text))
        for name, text in texts.items()
    }
    assert {name: ratio for name, ratio in ratios.items() if not 0.85 <= ratio <= 1.35} == {}


def test_every_kind_of_block_counts():
    text = "several words " * 100
    for message in (
        Message.assistant([ThinkingBlock(text)]),
        Message.assistant([ToolUseBlock("f", {"a": text})]),
        Message.tool_result("c", text),
        Message.tool_result("c", [ImageBlock("https://example.com/a.png")]),
        Message.user([OpaqueBlock("document", extra={"body": text})]),
    ):
        assert estimate_tokens(message) > 200


def test_the_estimate_of_an_attached_text_file_is_not_under_o200k(o200k):
    rows = range(500)
    for media_type, text in [
        ("text/plain", CHINESE * 20),
        ("text/x-python", inspect.getsource(fractions)),
        ("application/json", json.dumps([{"id": n, "name": f"item {n}"} for n in rows])),
        ("text/csv", "".join(f"{n},{n * 7919 % 1000 / 10},{n * n}\n" for n in rows)),
        ("text/plain", "".join(f"10:{n % 60:02}:07 INFO request {n} took {n}ms\n" for n in rows)),
    ]:
        file = FileBlock("f1", media_type=media_type, size=len(text.encode()))
        assert 0.95 < estimate_tokens(Message.user(file)) / len(o200k.encode(text)) < 2.6


def test_an_inline_file_is_sized_without_regard_to_its_base64():
    def sizes(data):
        encoded = base64.b64encode(data).decode()
        blocks = [
            ImageBlock(data=data, media_type="image/png"),
            ImageBlock(f"data:image/png;base64,{encoded}"),
            OpaqueBlock("document", extra={"source": {"type": "base64", "data": encoded}}),
        ]
        return [estimate_tokens(Message.user([block])) for block in blocks]

    assert sizes(b"x" * 10_000) == sizes(b"x" * 1_000_000)


def extra_tokens(tokenizer, text):
    state = AppState("s", count_tokens=count_with(tokenizer))
    state.add_message(Message.user(text))
    return state.token_count - count_with(tokenizer)(Message.user(""))


def test_a_tiktoken_encoding_plugs_in(o200k):
    assert extra_tokens(o200k, CHINESE) == len(o200k.encode(CHINESE))


def test_a_hugging_face_tokenizer_plugs_in():
    from tokenizers import Tokenizer

    settings = {
        "version": "1.0",
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "otter": 3, "##s": 4, "swim": 5},
        },
    }
    assert extra_tokens(Tokenizer.from_str(json.dumps(settings)), "otters swim otters") == 5


def test_a_counter_that_returns_no_count_is_refused():
    state = AppState("s", count_tokens=lambda message: 1.5)
    with pytest.raises(InvalidValueError, match="count_tokens"):
        state.add_message(Message.user("Hi"))
    assert state.seq == 0
