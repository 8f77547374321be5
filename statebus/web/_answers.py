"""A person's answer to a call, on whichever route it came."""

from collections.abc import Iterator
from contextlib import aclosing
from typing import NamedTuple

from starlette.exceptions import HTTPException

from statebus import AppState, Session
from statebus.errors import InvalidValueError, ToolStateError
from statebus.events import RunEnded, TurnStarted
from statebus.web._cuts import is_busy
from statebus.web._http import Action, optional, refuse_fields
from statebus.web._index import newest_first
from statebus.web._show import Json, Show, hides_call

#: Names that clients give to edited arguments. Each route takes one of them.
_EDITS = ("input", "editedArgs", "edited_args", "arguments", "args")


class Answer(NamedTuple):
    """``input`` replaces the arguments of a call that is approved."""

    key: str
    approved: bool
    reason: str | None = None
    input: Json | None = None
    remember: bool = False

    def actions(self) -> Iterator[Action]:
        """What `authorize` must allow. To edit a call is more than to approve it."""
        yield "approve" if self.approved else "deny"
        if self.input is not None:
            yield "edit_input"

    def apply(self, show: Show, state: AppState) -> None:
        key = self.key
        is_hidden = key in state.tool_calls and hides_call(state.snapshot(), key, show)
        if is_hidden and self.input is not None:
            raise HTTPException(
                403, f"the arguments of call {key!r} are hidden, so they cannot be edited"
            )
        try:
            if self.approved:
                state.approve(key, remember=self.remember, input=self.input)
            else:
                state.deny(key, self.reason, remember=self.remember)
        except ToolStateError:
            if is_hidden:  # The error names its tool.
                verb = "approve" if self.approved else "deny"
                raise ToolStateError(
                    f"cannot {verb} call {key!r}: it is not waiting for an answer"
                ) from None
            raise


async def refuse_if_run_ended(session: Session, key: str) -> None:
    """Refuse to approve a call that an ended run left asking, because no worker would run it."""
    state = await session.snapshot()
    is_asking = key in state.tool_calls and state.tool_calls[key].status == "asking"
    if not is_asking or is_busy(state):
        return
    async with aclosing(newest_first(session, state)) as log:
        async for event in log:
            if isinstance(event, TurnStarted):  # Not a worker's, so its owner may go on with it.
                return
            if isinstance(event, RunEnded):
                raise ToolStateError(
                    f"cannot approve call {key!r}: its run has ended; send a new message"
                )


def edited_input(body: Json, name: str, approved: bool) -> Json | None:
    """Read the field ``name``, and refuse edited arguments that would be ignored."""
    others = [other for other in _EDITS if other != name]
    refuse_fields(body, others, f"send edited arguments as {name!r}, with an approval")
    edited = optional(body, name, dict)
    if edited is not None and not approved:
        raise InvalidValueError(f"{name}: only an approval can change a call's arguments", name)
    return edited
