"""A strict reading of what providers accept, written without the window's own code."""

import base64

from statebus import estimate_tokens
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests import provider_rules


def check(window, max_messages=None, max_tokens=None):
    body = window[1:] if window and window[0].role == "system" else window
    assert len({message.id for message in window}) == len(window), "ids repeat"
    assert max_messages is None or len(body) <= max_messages, "too many messages"
    assert max_tokens is None or sum(map(estimate_tokens, body)) <= max_tokens, "too many tokens"
    if body:
        assert body[0].role == "user", "does not start with a user message"
    unanswered, running = [], set()
    for message in window:
        assert message.content, "an empty message"
        for block in message.content:
            if block.type == "tool_result":
                if block.tool_use_id in unanswered:
                    unanswered.remove(block.tool_use_id)
                else:
                    assert block.tool_use_id in running, "a result without its call just before it"
                is_running = block.extra.get("status") == "running"
                (running.add if is_running else running.discard)(block.tool_use_id)
            else:
                assert not unanswered, "something lies between a call and its result"
                assert block.type != "text" or block.text.strip(), "blank text"
        unanswered += [call.id for call in message.tool_calls]
    assert not unanswered, "a call without a result"


def size_of_files(window):
    body = window[1:] if window and window[0].role == "system" else window
    blocks = [block for message in body for block in message.content]
    results = [block.content for block in blocks if block.type == "tool_result"]
    blocks += [part for content in results if not isinstance(content, str) for part in content]
    inline = [base64.b64decode(block.data or "") for block in blocks if block.type == "image"]
    return sum(block.size for block in blocks if block.type == "file_ref") + sum(map(len, inline))


def check_requests(window):
    if any(message.role != "system" for message in window):
        strict = {"nine_character_ids": True, "user_after_tool": False, "server_fields": False}
        provider_rules.check_mistral(openai_chat.to_request(window, **strict))
        provider_rules.check_anthropic(anthropic.to_request(window))
        provider_rules.check_gemini(gemini.to_request(window))
        provider_rules.check_openai_chat(openai_chat.to_request(window))
        provider_rules.check_openai_responses(openai_responses.to_request(window))
