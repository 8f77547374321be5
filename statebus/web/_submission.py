"""The one way from a request to a turn.

A route or a protocol only says what its client asked for, as a `Submission`. Who may ask for that,
how large it may be and whether it has been done before are decided here, before anything is stored.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
from starlette.exceptions import HTTPException
from starlette.requests import Request

from statebus import AppState, Block, FileBlock, ImmutableState, Message, Session
from statebus.errors import InvalidValueError, NotFoundError, RefusedError, ToolStateError
from statebus.values import dump_json, to_json_data
from statebus.web._answers import Answer, refuse_if_run_ended
from statebus.web._attachments import MAX_FILES, named_files
from statebus.web._cuts import Cut, has_message, is_queued
from statebus.web._dispatch import Delivery
from statebus.web._http import Action, resolved
from statebus.web._settings import Settings
from statebus.web._show import allows, hides_call

_MAX_MESSAGES = 1000


class FileId(NamedTuple):
    """An attachment of the session."""

    id: str


class Upload(NamedTuple):
    """A file that came inside the request."""

    data: bytes
    media_type: str | None = None
    name: str | None = None


class Said(NamedTuple):
    """A user's message. With no ``id``, it gets a new one."""

    id: str | None
    parts: Sequence[Block | FileId | Upload]


class Result(NamedTuple):
    """What a tool that ran in the client gave."""

    key: str
    value: object
    is_error: bool = False


@attrs.frozen(kw_only=True)
class Submission:
    """``repeats`` says that the client posts old things again, so what is settled is passed over.

    Clients post back all the ``variables`` that they were shown, so only those that the app lets a
    page set are taken.
    """

    said: Sequence[Said] = ()
    mode: object = None
    answers: Sequence[Answer] = ()
    results: Sequence[Result] = ()
    variables: Mapping[str, Any] = attrs.Factory(dict)
    cut: Cut | None = None
    repeats: bool = True


class Outcome(NamedTuple):
    """``state`` is the first that holds all of a submission.

    ``message_id`` names the message that is to be answered, if any. One that ``overtakes`` has
    stopped the run before it.
    """

    state: ImmutableState
    message_id: str | None = None
    is_new: bool = False
    overtakes: bool = False


def is_client_call(app: Settings, state: ImmutableState, key: str) -> bool:
    """Whether a call waits for a result that a browser may give."""
    record = state.tool_calls.get(key)
    if record is None or record.status != "submitted":
        return False
    return allows(app.client_tools, record.call.name) and not hides_call(state, key, app.show)


def check_message_count(count: int) -> None:
    """Call this while looking for a history's new messages, since each one costs a look-up."""
    if count > _MAX_MESSAGES:
        raise HTTPException(413, f"messages: over the limit of {_MAX_MESSAGES:,} new messages")


async def is_known(app: Settings, session: Session, state: ImmutableState, message_id: str) -> bool:
    """Whether a message that a client holds is not new, though it may have left the transcript."""
    if has_message(state, message_id) or is_queued(state, message_id):
        return True
    with contextlib.suppress(NotFoundError):
        return bool(state.alternatives(message_id))
    return message_id in (await app.indexes.of(session, state)).erased


async def submit(app: Settings, request: Request, session: Session, asked: Submission) -> Outcome:
    """Store what a client asks for, and have it answered.

    A tab keeps a message that was refused, and posts it again before each later one. So if several
    messages are refused together, the newest is tried alone.
    """
    try:
        return await _submit(app, request, session, asked)
    except (HTTPException, InvalidValueError, NotFoundError) as error:
        if len(asked.said) < 2 or getattr(error, "status_code", 400) not in (400, 403, 413):
            raise
    return await _submit(app, request, session, attrs.evolve(asked, said=asked.said[-1:]))


async def _submit(app: Settings, request: Request, session: Session, asked: Submission) -> Outcome:
    dispatcher, cut = app.dispatcher, asked.cut
    mode = await dispatcher.admit(session, request, asked.mode) if asked.said or cut else None
    if not asked.repeats:  # So that a refusal tells nothing of the session.
        await _require_all(app, request, session, asked)
    state = await session.snapshot()
    asked = _without_settled(app, state, asked)
    if asked.repeats:
        await _require_all(app, request, session, asked)
    _check_size(app, asked)
    if cut and not (asked.said and await _is_repeat(app, session, state, asked.said[-1])):
        cut.check(state, app.show)
    messages = await _messages(app, session, state, asked.said)

    is_decided = False
    if asked.answers or asked.results or asked.variables:
        for answer in asked.answers:
            if answer.approved and dispatcher.uses_inbox and not asked.repeats:
                await refuse_if_run_ended(session, answer.key)
        state, is_decided = await session.update(partial(_settle, app, asked))
    if mode is None or (asked.said and not messages):
        resumed = await dispatcher.resume(session, request) if is_decided else None
        return Outcome(resumed or state, asked.said[-1].id if asked.said else None)
    metadata = None
    if messages and app.new_metadata and not (state.messages or state.inbox):
        first = app.bus.guarded(session.id, messages[0])
        metadata = await resolved(app.new_metadata(request, first))
    mode = "interrupt" if cut else mode
    delivery = Delivery(messages, mode, cut, metadata)
    state, message_id, is_new = await dispatcher.deliver(session, delivery, request)
    return Outcome(state, message_id, is_new, mode == "interrupt")


async def _require_all(
    app: Settings, request: Request, session: Session, asked: Submission
) -> None:
    for action in dict.fromkeys(_actions(asked)):
        await app.gate.require(request, session.id, action)


def _actions(asked: Submission) -> Iterator[Action]:
    for answer in asked.answers:
        yield from answer.actions()
    if asked.results:
        yield "result"
    if asked.variables:
        yield "set_variable"
    if asked.cut:
        yield "branch"
    if any(isinstance(part, Upload) for said in asked.said for part in said.parts):
        yield "upload"


def _without_settled(app: Settings, state: ImmutableState, asked: Submission) -> Submission:
    known = state.variables
    variables = {
        key: value
        for key, value in asked.variables.items()
        if allows(app.client_variables, key)
        and not (key in known and dump_json(to_json_data(known[key])) == dump_json(value))
    }
    results = [r for r in asked.results if not asked.repeats or is_client_call(app, state, r.key)]
    return attrs.evolve(asked, variables=variables, results=results)


def _check_size(app: Settings, asked: Submission) -> None:
    """A body with a history may be long, but what is new in it has the usual limits."""
    parts = [part for said in asked.said for part in said.parts]
    uploads = [len(part.data) for part in parts if isinstance(part, Upload)]
    if sum(not isinstance(part, Block) for part in parts) > MAX_FILES:
        raise InvalidValueError(f"attachments: over the limit of {MAX_FILES} files", "attachments")
    if app.max_upload is not None and max(uploads, default=0) > app.max_upload:
        raise HTTPException(413, f"a file is over {app.max_upload:,} bytes")
    if not asked.repeats:
        return
    new = [part.to_dict() for part in parts if isinstance(part, Block)]
    size = len(dump_json([new, *map(list, (*asked.answers, *asked.results))]).encode())
    if size + (sum(uploads) if app.max_upload is None else 0) > app.gate.max_body:
        raise HTTPException(413, f"the new content is over {app.gate.max_body:,} bytes")


async def _is_repeat(app: Settings, session: Session, state: ImmutableState, said: Said) -> bool:
    return said.id is not None and await is_known(app, session, state, said.id)


async def _messages(
    app: Settings, session: Session, state: ImmutableState, said: Sequence[Said]
) -> list[Message]:
    """Raise if the guards refuse the newest message, and leave out earlier ones that they do."""
    messages = []
    for each in said:
        try:
            blocks = await _blocks(app, session, each)
        except NotFoundError:
            if each.id in (await app.indexes.of(session, state)).erased:
                continue  # It is a repeat, and its files were erased with it.
            raise
        message = Message.user(blocks, id=each.id)
        try:
            if not (has_message(state, message.id) or is_queued(state, message.id)):
                app.bus.guarded(session.id, message)
        except RefusedError:
            if each is said[-1]:
                raise
        else:
            messages.append(message)
    return messages


async def _blocks(app: Settings, session: Session, said: Said) -> list[Block]:
    ids = [part.id for part in said.parts if isinstance(part, FileId)]
    named: Iterator[FileBlock] = iter(await named_files(app, session, ids))
    blocks: list[Block] = []
    for part in said.parts:
        if isinstance(part, Upload):
            part = await session.attach(part.data, media_type=part.media_type, name=part.name)
        blocks.append(next(named) if isinstance(part, FileId) else part)
    return blocks


def _settle(app: Settings, asked: Submission, state: AppState) -> tuple[ImmutableState, bool]:
    """Store the variables, answers and results, and say whether any call was settled."""
    for key, value in asked.variables.items():
        state.set_variable(key, value)
    before = state.seq
    for answer in asked.answers:
        try:
            answer.apply(app.show, state)
        except (NotFoundError, ToolStateError):
            # A client may have to answer a call that was settled in another tab. But it must hear
            # if that call runs with other arguments than its own.
            record = state.tool_calls.get(answer.key)
            if not asked.repeats or (record and answer.input not in (None, record.call.input)):
                raise
    for result in asked.results:
        if is_client_call(app, state.snapshot(), result.key):
            state.finish_tool(result.key, result.value, is_error=result.is_error)
        elif not asked.repeats:
            raise ToolStateError(f"call {result.key!r:.300} does not wait for a client's result")
    return state.snapshot(), state.seq > before
