"""Calls that must not run: those that were cut off, and those that the provider took back.

A call that was cut off stays a call, and gets an error result that asks the model to send it again.
One that was taken back stops being a call, so nothing can run it or wait for its result.
"""

from statebus import Block, OpaqueBlock, ToolUseBlock
from statebus.values import dump_json

DISCARDED = "discarded_call"


def cut_off(call: ToolUseBlock) -> ToolUseBlock:
    """Mark a call that the model never finished, so that it is not run with what came so far."""
    arguments = dump_json(call.input) if call.input and not call.arguments else call.arguments
    problem = "the reply ended before the arguments were complete"
    return call.replace(input={}, arguments=arguments, input_error=call.input_error or problem)


def lacks_arguments(call: ToolUseBlock) -> bool:
    """Tell whether a call has no JSON arguments, so that nothing shows if it arrived whole.

    JSON that was cut off fails to parse. Blank text and free text look the same either way.
    """
    return not (call.arguments or "").strip()


def discarded(call: Block, reason: str) -> OpaqueBlock:
    fields = {key: value for key, value in call.to_dict().items() if key != "key"}
    return OpaqueBlock(DISCARDED, extra={"reason": reason, "call": fields})
