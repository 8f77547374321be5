"""What is new in a run, and the endpoint that takes it."""

from collections.abc import Iterator

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from statebus import ImmutableState, Session
from statebus.errors import InvalidValueError
from statebus.web._agui._input import RunInput, read_run
from statebus.web._agui._run import Run
from statebus.web._agui._variables import set_by_page
from statebus.web._cuts import has_message
from statebus.web._following import follow
from statebus.web._http import required
from statebus.web._settings import Settings
from statebus.web._submission import (
    Result,
    Said,
    Submission,
    check_message_count,
    is_client_call,
    is_known,
    submit,
)

_NO_RESULT = "The page gave no result, and the user has sent another message."


async def run_agent(app: Settings, request: Request) -> Response:
    request, session, asked = await read_run(app, request, "/ag-ui")
    state = await session.snapshot()
    new = await what_is_new(app, session, state, asked)
    if new.said or new.answers or new.results:  # Any other run only loads the thread.
        new = attrs.evolve(new, variables=await set_by_page(app, session, state, asked))
    outcome = await submit(app, request, session, new)
    return follow(app, request, session, Run(app, asked, outcome))


async def what_is_new(
    app: Settings, session: Session, state: ImmutableState, asked: RunInput
) -> Submission:
    said, mode = await _said(app, session, state, asked), asked.props.get("mode")
    results = {result.key: result for result in _results(app, state, asked)}
    if said and mode is None:  # Or the message would wait behind a call that nobody will answer.
        results = {key: Result(key, _NO_RESULT, True) for key in _held(app, state, asked)} | results
    return Submission(said=said, mode=mode, answers=asked.answers, results=[*results.values()])


async def _said(
    app: Settings, session: Session, state: ImmutableState, asked: RunInput
) -> list[Said]:
    """Take only the user's newest words. A browser may not write the model's or the system's."""
    said = []
    for count, item in enumerate(reversed(asked.history), 1):
        if item.get("role") != "user":
            break
        if await is_known(app, session, state, required(item, "id", str)):
            break
        check_message_count(count)
        try:
            said.append(asked.said(item))
        except (InvalidValueError, HTTPException):
            if not said:  # A client keeps an earlier one that was refused, and posts it again.
                raise
    return said[::-1]


def _results(app: Settings, state: ImmutableState, asked: RunInput) -> Iterator[Result]:
    # CopilotKit repeats the answer to an interrupt as a tool's message.
    answered = {answer.key for answer in asked.answers}
    for item in asked.history:
        if item.get("role") != "tool" or not isinstance(key := item.get("toolCallId"), str):
            continue
        if key in answered or not is_client_call(app, state, key):
            continue
        # A call that is still open may have a stored result that says it is running.
        id = required(item, "id", str)
        if not (has_message(state, id) or has_message(state, id.rpartition(":result")[0])):
            yield asked.result(item)


def _held(app: Settings, state: ImmutableState, asked: RunInput) -> Iterator[str]:
    """Give the keys of the calls that this client has been handed, and that still wait for it."""
    for record in state.open_calls:
        call = record.call
        if call.name not in asked.tool_names or not is_client_call(app, state, call.key):
            continue
        lists = (item.get("toolCalls") for item in asked.history)
        posted = (each for calls in lists if isinstance(calls, list) for each in calls)
        if any(isinstance(each, dict) and each.get("id") == call.key for each in posted):
            yield call.key
