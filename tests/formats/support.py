"""What the tests of the three provider formats share."""

import json

from statebus import Message
from statebus.formats import anthropic, openai_chat, openai_responses
from tests.provider_rules import check_anthropic, check_openai_chat, check_openai_responses

FORMATS = {"anthropic": anthropic, "openai-chat": openai_chat, "openai-responses": openai_responses}
CHECKS = {
    anthropic: check_anthropic,
    openai_chat: check_openai_chat,
    openai_responses: check_openai_responses,
}
HISTORY_KEYS = ("system", "messages", "instructions", "input")


def stored(messages):
    return [Message.from_dict(json.loads(json.dumps(m.to_dict()))) for m in messages]


def round_trip(module, body):
    return module.to_request(stored(module.from_request(body)))


def valid(module, messages):
    request = module.to_request(messages)
    CHECKS[module](request)
    return request


def histories(samples, folder):
    """Yield the file name and the history fields of each recorded request."""
    paths = sorted((samples / folder).iterdir())
    assert paths
    for path in paths:
        text = path.read_text(encoding="utf-8")
        for line in text.splitlines() if path.suffix == ".jsonl" else [text]:
            body = json.loads(line)
            body = {"messages": body} if isinstance(body, list) else body
            yield path.name, {key: body[key] for key in HISTORY_KEYS if key in body}
