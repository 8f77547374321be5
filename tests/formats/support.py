"""What the tests of the provider formats share."""

import json
import subprocess
import sys

from statebus import Message
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests import provider_rules

#: The formats that have recorded traffic, by the name of its folder.
SAMPLED = {"anthropic": anthropic, "openai-chat": openai_chat, "openai-responses": openai_responses}
FORMATS = SAMPLED | {"gemini": gemini}
CHECKS = {
    anthropic: provider_rules.check_anthropic,
    gemini: provider_rules.check_gemini,
    openai_chat: provider_rules.check_openai_chat,
    openai_responses: provider_rules.check_openai_responses,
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


def under_a_memory_cap(code, *args):
    """Return what Python code prints in a process that may use 500 MiB."""
    cap = "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (500 * 2**20,) * 2)\n"
    command = [sys.executable, "-c", cap + code, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stderr, done.returncode) == ("", 0)
    return done.stdout
