"""All that the adapter needs of Pydantic AI beyond its public names.

A version that lacks any of it raises `SetupError`, because a guess could store a wrong history.
"""

import inspect
from operator import attrgetter
from typing import Any

import pydantic_ai
from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ModelFallback, RetryOnModelErrors
from pydantic_ai.models.fallback import FallbackModel

from statebus.errors import SetupError


def unsupported(what: object) -> SetupError:
    return SetupError(
        f"Live does not work with Pydantic AI {pydantic_ai.__version__} ({what}); "
        "upgrade statebus, or install Pydantic AI 2.85"
    )


def _private(owner: object, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError as error:
        raise unsupported(error) from error


try:
    from pydantic_ai._agent_graph import SetFinalResult, mark_deferred_pause
    from pydantic_ai._deferred_capabilities import registered_loaded_capability_ids
    from pydantic_ai.capabilities._pending_messages import PendingMessageDrainCapability
    from pydantic_ai.toolsets._tool_search import parse_discovered_tools
except ImportError as error:
    raise unsupported(error) from error

#: It delivers enqueued messages, which the adapter must see before any processor does.
ENQUEUER = PendingMessageDrainCapability
_COMPLETION = inspect.unwrap(_private(AbstractAgent, "_complete_streamed_run")).__code__
if not {"messages", "graph_ctx"} <= {*_COMPLETION.co_varnames}:
    raise unsupported("_complete_streamed_run has other arguments")


def can_pause(ctx: RunContext[Any]) -> bool:
    """Whether this run's output may be ``DeferredToolRequests``."""
    return bool(_of_graph(ctx, "deps.output_schema.allows_deferred_tools"))


def only_compacts(ctx: RunContext[Any]) -> bool:
    """Whether this run is ``agent.compact_history()``."""
    return bool(_of_graph(ctx, "deps.compaction_only"))


def judges_responses(owner: object) -> bool:
    """Whether a model or a capability may reject whole responses, which a stream prevents."""
    if not isinstance(owner, FallbackModel | ModelFallback | RetryOnModelErrors):
        return False
    return bool(_private(owner, "_predicates.response_handlers"))


def sets_output(node: object) -> bool:
    """Whether this node only ends the run, as the one that completes ``run_stream`` does."""
    return isinstance(node, SetFinalResult)


def mark_paused(request: ai.ModelRequest) -> None:
    """Have a run go on with the calls that this request leaves open, and not close them."""
    mark_deferred_pause(request)
    request.state = "complete"


def recall_tools(ctx: RunContext[Any]) -> None:
    """Find the loaded capabilities and discovered tools again, now that there is a history."""
    ctx.loaded_capability_ids.update(
        registered_loaded_capability_ids(ctx.messages, ctx.capabilities.keys())
    )
    ctx.discovered_tool_names.update(parse_discovered_tools(ctx.messages))


def run_messages(ctx: RunContext[Any]) -> list[ai.ModelMessage]:
    """Return the run's history. Its first node replaces the list that earlier contexts have."""
    messages: list[ai.ModelMessage] = _of_graph(ctx, "state.message_history")
    return messages


def streamed_messages(ctx: RunContext[Any]) -> list[ai.ModelMessage] | None:
    """Return the list behind ``run_stream``'s result, if that is now completing this run.

    It puts the last response and its tools' results in a copy of the history that no hook is given.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is _COMPLETION:
            names = frame.f_locals
            is_ours = _private(names["graph_ctx"], "state.run_id") == ctx.run_id
            return names["messages"] if is_ours else None
    return None


def _of_graph(ctx: RunContext[Any], path: str) -> Any:
    return _private(ctx, f"_output_submitter.ctx.{path}")
