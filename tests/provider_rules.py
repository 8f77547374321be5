"""Strict checkers for provider requests. They share no code with `statebus.formats`.

Each raises AssertionError with the broken rule. They take the harsher reading wherever a provider's
rules are in doubt, so a request that passes is safe to send.
"""

from tests.rules.anthropic import check_anthropic
from tests.rules.chat import check_mistral, check_openai_chat
from tests.rules.gemini import check_gemini
from tests.rules.responses import check_openai_responses

__all__ = [
    "check_anthropic",
    "check_gemini",
    "check_mistral",
    "check_openai_chat",
    "check_openai_responses",
]
