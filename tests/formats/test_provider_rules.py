"""The checkers that other tests lean on do reject broken requests."""

import pytest

from tests.provider_rules import check_anthropic, check_openai_chat, check_openai_responses

ASK = {"role": "user", "content": "Hi"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
FUNCTION = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALLS = {"role": "assistant", "tool_calls": [FUNCTION]}
TOOL = {"role": "tool", "tool_call_id": "a", "content": ""}


@pytest.mark.parametrize(
    ("messages", "rule"),
    [
        ([USE, RESULT], "first message"),
        ([ASK, USE], "has no tool_result"),
        ([ASK, USE, ASK, RESULT], "in the next message"),
        ([RESULT], "in the next message"),
        ([ASK, USE, RESULT, USE, RESULT], "must be unique"),
        (
            [
                ASK,
                USE,
                {"role": "user", "content": [{"type": "text", "text": "a"}, *RESULT["content"]]},
            ],
            "come first",
        ),
        ([{"role": "user", "content": " "}], "blank"),
        ([ASK, {"role": "assistant", "content": "a "}], "whitespace"),
        ([ASK, {"role": "system", "content": "a"}, ASK], "misplaced"),
        (
            [ASK, {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]}],
            "signature",
        ),
    ],
)
def test_the_anthropic_checker_rejects(messages, rule):
    with pytest.raises(AssertionError, match=rule):
        check_anthropic({"messages": messages})


def test_the_anthropic_checker_wants_thinking_first_in_an_unfinished_loop():
    check_anthropic({"messages": [ASK, USE, RESULT]})
    with pytest.raises(AssertionError, match="begin with its thinking"):
        check_anthropic({"messages": [ASK, USE, RESULT], "thinking": {"type": "enabled"}})


@pytest.mark.parametrize(
    ("messages", "rule"),
    [
        ([CALLS], "followed by their tool messages"),
        ([CALLS, ASK, TOOL], "followed by their tool messages"),
        ([TOOL], "answers no call"),
        ([{"role": "assistant", "content": "a", "tool_calls": []}], "must not be empty"),
        ([{"role": "assistant", "tool_calls": [FUNCTION | {"id": "a" * 41}]}], "1 to 40"),
        ([{"role": "assistant", "content": None}], "content is required"),
        ([CALLS, TOOL | {"content": [{"type": "image_url", "image_url": {}}]}], "in this role"),
    ],
)
def test_the_chat_checker_rejects(messages, rule):
    with pytest.raises(AssertionError, match=rule):
        check_openai_chat({"messages": messages})


@pytest.mark.parametrize(
    ("items", "rule"),
    [
        ([{"type": "function_call", "call_id": "a", "name": "f", "arguments": ""}], "no output"),
        ([{"type": "function_call_output", "call_id": "a", "output": ""}], "answers no call"),
        ([{"type": "reasoning", "id": "rs", "summary": []}, ASK], "the item that followed it"),
        ([{"role": "user", "content": [{"type": "text", "text": "a"}]}], "no 'text' here"),
    ],
)
def test_the_responses_checker_rejects(items, rule):
    with pytest.raises(AssertionError, match=rule):
        check_openai_responses({"input": items})
