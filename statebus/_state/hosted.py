"""The calls and results of providers' own tools, which a transcript holds as opaque blocks.

statebus does not run these tools or track their calls. It only has to know which block answers
which, since every provider refuses one of the two without the other.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from statebus._model.blocks import Block, OpaqueBlock, ToolResultBlock
from statebus._model.message import Message

RESPONSES = "openai_responses"
#: For each of Gemini's blocks: the field that holds its id, its tool, and whether it is a result.
_GEMINI = {
    "executable_code": ("executableCode", "code", False),
    "code_execution_result": ("codeExecutionResult", "code", True),
    "tool_call": ("toolCall", "tool", False),
    "tool_response": ("toolResponse", "tool", True),
}


class Half(NamedTuple):
    """A call or a result. The two halves of a pair have the same ``id``.

    A call ``may_wait`` if the provider runs it, and can go on with it in a later request.
    """

    id: str
    is_result: bool
    may_wait: bool = False


def half_of(block: Block) -> Half | None:
    if type(block) is not OpaqueBlock:
        return None
    kind = block.type
    if RESPONSES in block.extra:
        return _responses_half(kind, child(block.extra, RESPONSES, "fields"))
    if "gemini" in block.extra and kind in _GEMINI:
        field, tool, is_result = _GEMINI[kind]
        id = child(block.extra, "gemini", "fields", field).get("id")
        return Half(f"{tool} {id}", is_result, not is_result)
    if kind.endswith("_tool_use"):
        return Half(str(block.extra.get("id")), False, True)
    if kind.endswith("_tool_result"):
        return Half(str(block.extra.get("tool_use_id")), True)
    return None


def _responses_half(kind: str, item: Mapping[str, Any]) -> Half | None:
    if kind.endswith(("_output", "_response")):
        # A local shell's output names its call under "id". A hosted tool search may name none.
        own_id = item.get("id") if kind == "local_shell_call_output" else None
        return Half(str(item.get("call_id") or item.get("approval_request_id") or own_id), True)
    if kind == "mcp_approval_request":
        return Half(str(item.get("id")), False)
    if item.get("call_id") or kind == "tool_search_call":
        return Half(str(item.get("call_id")), False, kind == "program")
    return None


def is_result(block: Block) -> bool:
    """Tell whether a block answers a call of any kind."""
    if type(block) is not OpaqueBlock:
        return type(block) is ToolResultBlock
    half = half_of(block)
    return half is not None and half.is_result


def holds_results(message: Message) -> bool:
    return message.role == "user" and any(map(is_result, message.content))


def user_speaks(message: Message) -> bool:
    """Tell whether this is a user message that holds more than results."""
    if message.role == "user":
        for block in message.content:
            if type(block) is not ToolResultBlock and not is_result(block):
                return True
        return message.erased and not message.content
    return False


def is_compaction(block: Block) -> bool:
    """Tell whether a block is a provider's summary. One of Anthropic's with no content failed."""
    return block.type == "compaction" and bool(
        block.extra.get("content") or RESPONSES in block.extra
    )


def child(data: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """Return a nested object, or an empty one."""
    for key in keys:
        found = data.get(key)
        data = found if isinstance(found, dict) else {}
    return data
