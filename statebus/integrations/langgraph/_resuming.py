"""Where a live run starts, and with what input, given what has happened in its session since."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.types import Command, StateSnapshot
from pydantic import BaseModel

from statebus import AppState, ImmutableState, Message, Session, ToolCall, thaw
from statebus.errors import MisuseError
from statebus.integrations.kit import abandon_call, arrange_for_model, find_call
from statebus.integrations.langgraph._calls import is_batch, is_single
from statebus.integrations.langgraph._reading import Reader
from statebus.integrations.langgraph._records import (
    ASKED,
    CHECKPOINT,
    MESSAGES,
    Saved,
    place_of,
    unpack,
)
from statebus.integrations.langgraph._run import LiveRun
from statebus.integrations.langgraph._views import as_message, is_prompt, message_of

_NOT_RUN = "The tool was not run."


class Start(NamedTuple):
    """A run's checkpoint, and the messages that the transcript has after it."""

    checkpoint_id: str | None
    later: Sequence[Message]
    is_rewound: bool = False
    #: Whether the caller has named the checkpoint.
    is_chosen: bool = False
    #: The users' messages from before the checkpoint that the graph lacks.
    missed: Sequence[Message] = ()


def find_start(reader: Reader) -> Start:
    """Take the latest checkpoint, or if that was cut off, the last one that the transcript has."""
    saved, state = reader.saved("", reader.latest("")), reader.state
    is_rewound = saved is not None and _is_left_behind(reader, saved)
    if is_rewound:
        found = reader.all(CHECKPOINT + place_of("")).values()
        fitting = [one for one in found if one.tip is None or reader.place(one.tip) >= 0]
        saved = max(
            fitting,
            key=lambda one: (
                reader.place(one.tip),
                one.tip_time == reader.time_of(one.tip),
                one.id,
            ),
            default=None,
        )
        if saved is None and all(one.parent for one in found):
            raise MisuseError(
                f"session {state.session_id!r} was rewound to before the checkpoints that pruning "
                "has left; call switch_to() to go back, or use a new thread"
            )
    place = reader.place(saved.tip) if saved else -1
    if saved and saved.tip and place < 0:  # The app has removed that message.
        place = max((i for i, m in enumerate(state.messages) if m.role == "assistant"), default=-1)
    missed = [state.messages[i] for i in map(reader.place, saved.missed if saved else ()) if i >= 0]
    # What a node has written in a step that did not end is no message from a user.
    writes = reader.writes("", saved.id) if saved and not is_rewound else []
    own = {ref.view for _, name, value in writes if name == MESSAGES for ref in reader.refs(value)}
    later = [message for message in state.messages[place + 1 :] if message.id not in own]
    return Start(saved.id if saved else None, later, is_rewound, missed=missed)


def _is_left_behind(reader: Reader, saved: Saved) -> bool:
    """Whether its tip was cut off, or has given way to another branch's message of the same id."""
    if saved.tip is None:
        return False
    if (time := reader.time_of(saved.tip)) is None:
        return reader.is_cut_off(saved.tip)
    if time == saved.tip_time:
        return False
    others = reader.all(CHECKPOINT + place_of("")).values()
    return any((one.tip, one.tip_time) == (saved.tip, time) for one in others)


async def input_for(
    session: Session, live: LiveRun, start: Start, snapshot: StateSnapshot | None, given: Any
) -> Any:
    """Return what to give the graph in place of the caller's input."""
    state = await session.snapshot()
    if live.is_chat and _is_state_object(given):
        # The second key stands for the object's other fields.
        fields = {MESSAGES: given.messages, "": None}
        fields = await input_for(session, live, start, snapshot, fields)
        if fields[MESSAGES] is not given.messages:
            given = copy.copy(given)
            object.__setattr__(given, MESSAGES, fields[MESSAGES])  # It may be frozen.
        return given
    # A missed message waits while the graph has work left to go on with.
    if given is not None or not (snapshot and snapshot.next) or any(map(is_prompt, start.later)):
        start = start._replace(later=[*start.missed, *start.later])
    if live.is_chat and (given is None or isinstance(given, dict)):
        given = await _with_transcript(session, live, start, state, given)
    if isinstance(given, dict) and MESSAGES in given:
        new = _listed(given[MESSAGES])
        if call_ids := _open_calls([*_messages(snapshot), *new], len(new)):
            results = await live.update(lambda state: _results(state, call_ids, start.is_chosen))
            live.shown.adopted |= {result.id for result in results if result.id}
            return {**given, MESSAGES: [*results, *new]}
    if snapshot and not start.is_chosen and (given is None or isinstance(given, Command)):
        return await _with_answers(session, live, state, snapshot, given)
    return given


async def _with_transcript(
    session: Session, live: LiveRun, start: Start, state: ImmutableState, given: Any
) -> Any:
    """Put first what the transcript has and the graph lacks, and give no prompt twice."""
    later = [m for m in start.later if not m.interrupted and not (m.erased and is_prompt(m))]
    if start.checkpoint_id and not start.is_rewound:
        # Any other message is a reply that no node kept, or the result of a call that is open.
        later = [m for m in later if is_prompt(m) or m.role == "system"]
    if given is None and not any(map(is_prompt, later[-1:])):
        if later and start.is_rewound:
            raise MisuseError(
                f"no checkpoint of thread {session.id!r} matches where its transcript was rewound "
                "to; rewind to a user's message, or give a new one"
            )
        return None
    new = [] if given is None else _listed(given.get(MESSAGES, []))
    last = state.messages[-1] if state.messages else None
    is_there = last is not None and (last in later[-1:] or live.run.joined)
    if last and is_there and new and _repeats(new[-1], last):
        new = new[:-1]
        if not (later or new or given.keys() - {MESSAGES}):
            return None
    elif not later:
        return given
    ids = {message.id for message in map(as_message, new) if message}
    views = [
        view
        for view in arrange_for_model(await session.load_attachments(later))
        if view.id not in ids
    ]
    lacking: list[BaseMessage] = []
    for view in views:
        is_split = any(message.id == view.id for message in lacking[-1:])
        lacking.append(message_of(view, None if is_split else view.id))
    live.shown.adopted |= {view.id for view in views}
    return {**(given or {}), MESSAGES: [*lacking, *new]}


def _messages(snapshot: StateSnapshot | None) -> list[Any]:
    is_chat = snapshot and isinstance(snapshot.values, dict)
    return _listed(snapshot.values.get(MESSAGES, [])) if snapshot and is_chat else []


def _is_state_object(given: Any) -> bool:
    is_object = isinstance(given, BaseModel) or is_dataclass(given)
    return is_object and isinstance(getattr(given, MESSAGES, None), list)


def _listed(messages: Any) -> list[Any]:
    return list(messages) if isinstance(messages, list) else [messages]


def _repeats(value: Any, prompt: Message) -> bool:
    message = as_message(("user", value) if isinstance(value, str) else value)
    is_human = message is not None and message.type == "human" and is_prompt(prompt)
    return bool(message and is_human and message.text == prompt.text)


def _open_calls(items: list[Any], count_new: int) -> list[str]:
    """Return the calls of the graph's last reply that neither it nor the input has results for."""
    answered = set()
    for back, message in enumerate(map(as_message, reversed(items))):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif back >= count_new:
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return [id for call in calls if (id := call["id"]) and id not in answered]
    return []


def _results(state: AppState, call_ids: Iterable[str], is_past: bool) -> list[BaseMessage]:
    """Take each call's result from the transcript, where one that has none is closed first."""
    results: list[BaseMessage] = []
    for call_id in call_ids:
        record = None if is_past else find_call(state, call_id)
        view = abandon_call(state, record.call) if record else None
        if view is None:
            results.append(ToolMessage(_NOT_RUN, tool_call_id=call_id, status="error"))
        else:
            results.append(message_of(view, view.id))
    return results


async def _with_answers(
    session: Session,
    live: LiveRun,
    state: ImmutableState,
    snapshot: StateSnapshot,
    given: Command[Any] | None,
) -> Command[Any] | None:
    """Carry the session's answers to the graph, or those of a Command to the session."""
    by_key = {ASKED + interrupt.id: interrupt for interrupt in snapshot.interrupts}
    resume, answers = given.resume if given else None, {}
    is_map = isinstance(resume, dict) and any(ASKED + str(id) in by_key for id in resume)
    for key, data in (await session.read_records(list(by_key))).items():
        interrupt, (call_ids, is_in_tool) = by_key[key], unpack(key, data)
        records = [record for id in call_ids if (record := find_call(state, id))]
        own = resume.get(interrupt.id) if is_map and resume else resume
        if own is not None:
            live.decided.update(call_ids)
            if not is_in_tool:
                await _deny_rejected(live, call_ids, own)
        elif len(records) < len(call_ids) or any(
            r.status in ("pending", "asking") for r in records
        ):
            live.undecided.update(call_ids)
        else:
            answers[interrupt.id] = _answer(interrupt.value, records, is_in_tool, snapshot)
            live.decided.update(() if is_in_tool else call_ids)
    return Command(resume=answers) if answers and given is None else given


def _answer(
    request: Any, records: list[ToolCall], is_in_tool: bool, snapshot: StateSnapshot
) -> Any:
    """Return the value with which to resume, in the shape that the interrupt expects."""
    actions = request["action_requests"] if is_batch(request) else [request]
    if not (is_batch(request) or is_single(request)):
        result = records[0].result
        return result.text if result and not result.is_error else result is None
    if is_in_tool:  # A sub-agent asks, and the session has answered for the call that runs it.
        decisions = [{"type": "approve"} for _ in actions]
    else:
        decisions = [_decision(*pair) for pair in zip(actions, records, strict=True)]
    if is_single(request):
        return decisions[0]
    # An edit in the session has reached the graph's own message, from which the calls are taken.
    # Sent as an edit too, it would have the model told that its message has other arguments.
    last = _messages(snapshot)[-1:]
    calls = {call["id"]: call["args"] for m in last for call in getattr(m, "tool_calls", ())}
    for index, (record, review) in enumerate(zip(records, request["review_configs"], strict=False)):
        is_in_message = calls.get(record.call.id) == thaw(record.call.input)
        may_edit = {"approve", "edit"} <= set(review["allowed_decisions"])
        if decisions[index]["type"] == "edit" and is_in_message and may_edit:
            decisions[index] = {"type": "approve"}
    return {"decisions": decisions}


def _decision(action: dict[str, Any], record: ToolCall) -> dict[str, Any]:
    if record.result is not None:
        kind = "reject" if record.result.is_error else "respond"
        return {"type": kind, "message": record.result.text}
    if (args := thaw(record.call.input)) != action["args"]:
        return {"type": "edit", "edited_action": {"name": action["name"], "args": args}}
    return {"type": "approve"}


async def _deny_rejected(live: LiveRun, call_ids: list[str], answer: Any) -> None:
    decisions = answer.get("decisions", [answer]) if isinstance(answer, dict) else []

    def deny(state: AppState) -> None:
        for call_id, decision in zip(call_ids, decisions, strict=True):
            record = find_call(state, call_id)
            is_rejected = isinstance(decision, dict) and decision.get("type") == "reject"
            if is_rejected and record and record.status == "asking":
                state.deny(record.call, str(decision.get("message") or "") or None)

    if isinstance(decisions, list) and len(decisions) == len(call_ids):
        await live.update(deny)
