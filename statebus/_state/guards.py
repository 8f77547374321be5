"""Running a message through the guards before it is stored.

A guard that fails, or breaks the rules for what it may return, refuses the message too. So the
commands that must leave a valid history have only `RefusedError` to deal with.
"""

import inspect
from collections.abc import Callable, Sequence

from statebus._model.blocks import ToolResultBlock, ToolUseBlock
from statebus._model.message import Message
from statebus._state.subscribers import logger, name_of
from statebus.errors import MisuseError, RefusedError

Guard = Callable[[str, Message], Message | None]


def run_guards(guards: Sequence[Guard], session_id: str, message: Message) -> Message:
    """Return what is to be stored, or raise `RefusedError`."""
    for guard in guards:
        try:
            answer = guard(session_id, message)
            if answer is not None and answer is not message:
                message = _accept(message, answer)
        except (RefusedError, KeyboardInterrupt):
            raise
        except BaseException as error:
            # A reason is shown to browsers and models, and the error's text may quote the message.
            name = name_of(guard)
            logger.error("guard %s failed in session %r", name, session_id, exc_info=error)
            raise RefusedError(f"the guard {name} failed; see the log") from error
    return message


def guard_result(guards: Sequence[Guard], session_id: str, message: Message) -> Message:
    """Guard the message of one tool result. A call needs its answer, so a refusal becomes one."""
    try:
        return run_guards(guards, session_id, message)
    except RefusedError as refusal:
        (result,) = message.tool_results
        # A call that was denied, or never finished, still says so.
        error_type = "withheld" if result.error_type in (None, "error") else result.error_type
        withheld = ToolResultBlock(
            result.tool_use_id,
            f"The result was withheld: {refusal.reason:.20000}",
            is_error=True,
            error_type=error_type,
            call_key=result.call_key,
        )
        return message.replace(content=withheld)


def _accept(old: Message, new: object) -> Message:
    if inspect.iscoroutine(new):
        new.close()
    if type(new) is not Message:
        raise MisuseError(f"a guard returns a Message or None, not {type(new).__name__}")
    if _identity(new) != _identity(old):
        raise MisuseError(
            "a guard must keep the message's id and role, and the ids and keys of its calls and "
            "results; change a message or a block with its replace()"
        )
    before = iter(old.tool_calls)
    content = [_in_step(next(before), b) if type(b) is ToolUseBlock else b for b in new.content]
    return new.replace(content=content, usage=new.usage or old.usage)


def _identity(message: Message) -> object:
    calls = [(call.id, call.key) for call in message.tool_calls]
    results = [(result.tool_use_id, result.call_key) for result in message.tool_results]
    return message.id, message.role, calls, results


def _in_step(old: ToolUseBlock, new: ToolUseBlock) -> ToolUseBlock:
    """A call may hold its input twice, as data and as text. A change to one must reach both."""
    if new.arguments == old.arguments:
        return new if new.input == old.input else new.replace(arguments=None)
    if new.arguments is not None and new.input == old.input:
        return new.with_arguments(new.arguments)
    return new
