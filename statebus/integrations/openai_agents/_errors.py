"""The adapter's errors, which need no SDK."""

from statebus import StateBusError

NO_SDK = "this needs the OpenAI Agents SDK; install statebus with its `openai-agents` extra"


class RunStoppedError(StateBusError):
    """The run was ended by Stop, a rewind, a reset, a deletion or the closing of its bus."""
