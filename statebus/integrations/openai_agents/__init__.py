"""The OpenAI Agents SDK on statebus. This module can be imported without the SDK."""

from typing import TYPE_CHECKING, Any

from statebus.errors import SetupError
from statebus.integrations.kit import Target, connect
from statebus.integrations.openai_agents._errors import NO_SDK, RunStoppedError
from statebus.integrations.openai_agents._session import StateBusSession

if TYPE_CHECKING:
    from statebus.integrations.openai_agents._runner import LiveRunner

__all__ = ["RunStoppedError", "StateBusSession", "live"]


def live(runner: Any, target: Target, *, stream: bool = True) -> "LiveRunner":
    """Wrap the SDK's ``Runner``, so that each run is a live, durable turn of a session.

        result = await live(Runner, "chat.db").run(agent, "Hello", session_id="alice")

    ``target`` is a path, a URL, a store or a bus. Pass ``stream=False`` for a model that cannot
    stream, and viewers get whole replies from ``run`` and ``run_sync``.
    """
    try:
        import agents  # noqa: F401
    except ImportError as error:
        raise SetupError(NO_SDK) from error
    from statebus.integrations.openai_agents._runner import LiveRunner

    return LiveRunner(runner, connect(target), stream)
