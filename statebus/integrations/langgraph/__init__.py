"""LangGraph on statebus: a checkpointer, and `live` for tokens, turns, Stop and approvals."""

from statebus.errors import SetupError

try:
    from statebus.integrations.langgraph._live import live
    from statebus.integrations.langgraph._saver import StateBusSaver
except ImportError as error:
    raise SetupError(
        "the LangGraph adapter needs langgraph; install statebus with its `langgraph` extra"
    ) from error

__all__ = ["StateBusSaver", "live"]
