"""The checkers that other tests lean on do reject broken requests."""

import pytest

from tests.provider_rules import (
    check_anthropic,
    check_gemini,
    check_mistral,
    check_openai_chat,
    check_openai_responses,
)

ASK = {"role": "user", "content": "Hi"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
FUNCTION = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALLS = {"role": "assistant", "tool_calls": [FUNCTION]}
TOOL = {"role": "tool", "tool_call_id": "a", "content": ""}
GIF = {"type": "base64", "media_type": "image/png", "data": "R0lGODlh"}
NO_PDF = GIF | {"media_type": "application/pdf"}


def said(*blocks):
    return {"role": "assistant", "content": list(blocks)}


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
        ([ASK, said({"type": "server_tool_use", "id": "s"}), ASK], "have no result"),
        ([ASK, said({"type": "mcp_tool_result", "tool_use_id": "s"})], "has no call"),
        ([ASK, said({"type": "compaction", "signature": "s"})], "must come first"),
        ([ASK, said(*USE["content"], {"type": "fallback"}), RESULT], "declined"),
        ([ASK, said(USE["content"][0] | {"name": ""}), RESULT], "bad tool name"),
        ([ASK, said(USE["content"][0] | {"caller": {"tool_id": "s"}}), RESULT], "the caller"),
        ([{"role": "user", "content": [{"type": "tool_removal"}]}], "needs the system role"),
        ([{"role": "user", "content": [{"type": "image", "source": GIF}]}], "a gif is labelled"),
        ([{"role": "user", "content": [{"type": "document", "source": GIF}]}], "bad media type"),
        ([{"role": "user", "content": [{"type": "document", "source": NO_PDF}]}], "is not one"),
        ([{"role": "user", "content": [{"type": "file_ref"}]}], "field of statebus"),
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
        ([{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}], "no output"),
        ([{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{"}], "JSON object"),
        ([{"type": "shell_call", "call_id": "a"}], "no output"),
        ([{"type": "shell_call_output", "call_id": "a"}], "answers no call"),
        ([{"type": "program", "call_id": "a"}], "needs its id"),
        ([{"type": "program", "call_id": "a", "id": "p"}, ASK], "has no output"),
        ([{"type": "compaction", "created_by": "u"}], "output only"),
        ([{"type": "function_call_output", "call_id": "a", "output": ""}], "answers no call"),
        ([{"type": "reasoning", "id": "rs", "summary": []}, ASK], "the item that followed it"),
        ([{"role": "user", "content": [{"type": "text", "text": "a"}]}], "no 'text' here"),
        ([{"role": "user", "content": [{"type": "input_file"}]}], "one source"),
    ],
)
def test_the_responses_checker_rejects(items, rule):
    with pytest.raises(AssertionError, match=rule):
        check_openai_responses({"input": items})


def test_the_mistral_checker_rejects_ordinary_ids_and_a_user_after_a_tool():
    with pytest.raises(AssertionError, match="nine letters"):
        check_mistral({"messages": [CALLS, TOOL]})
    calls = CALLS | {"tool_calls": [FUNCTION | {"id": "a" * 9}]}
    with pytest.raises(AssertionError, match="a role after tool"):
        check_mistral({"messages": [calls, TOOL | {"tool_call_id": "a" * 9}, ASK]})


TEXT, CALL = {"text": "a"}, {"functionCall": {"name": "f"}}
ANSWER = {"functionResponse": {"name": "f", "response": {}}}


@pytest.mark.parametrize(
    ("contents", "rule"),
    [
        ([("model", TEXT)], "first content"),
        ([("user", {"text": ""})], "must not be empty"),
        ([("user", ANSWER)], "one response"),
        ([("user", TEXT), ("model", CALL)], "no response"),
        ([("user", TEXT), ("model", TEXT), ("model", CALL)], "must follow the user"),
        ([("user", TEXT), ("model", CALL), ("user", ANSWER)], "needs a signature"),
    ],
)
def test_the_gemini_checker_rejects(contents, rule):
    with pytest.raises(AssertionError, match=rule):
        check_gemini({"contents": [{"role": role, "parts": [part]} for role, part in contents]})
