"""A capability that keeps a Pydantic AI agent's conversations in statebus sessions."""

from statebus.errors import SetupError

try:
    import pydantic_ai  # noqa: F401
except ImportError as error:
    raise SetupError(
        "Live needs Pydantic AI; install statebus with its `pydantic-ai` extra"
    ) from error

from statebus.integrations.pydantic_ai._live import Live

__all__ = ["Live"]
