"""OpenAI's Chat Completions API, and the servers that are compatible with it."""

from statebus.formats.openai_chat._read import from_request
from statebus.formats.openai_chat._record import record
from statebus.formats.openai_chat._write import to_request

__all__ = ["from_request", "record", "to_request"]
