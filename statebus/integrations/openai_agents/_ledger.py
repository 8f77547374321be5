"""The session that the SDK sees during a live run.

The SDK saves a step's items when the step is over. Viewers and crash recovery need them sooner, so
the prompt, each reply and each result are stored as they come. When the SDK saves them, only what
is new or different is written. What a guard changed is put in the model's input too.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from statebus import AppState, ImmutableState, Message, Source, ToolCall, Turn, Usage
from statebus.formats.openai_responses import from_item
from statebus.integrations.kit import Run, RunReply, abandon_call, find_call, put_message
from statebus.integrations.openai_agents._history import (
    AGENT,
    MAX_BYTES,
    ORDER,
    Item,
    add_item,
    bare_items,
    load_items,
    messages_of,
    readable,
)

_CONTINUE = "[Your reply was cut off. Continue from exactly where it stopped, and repeat nothing.]"
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


@dataclass
class _Early:
    """An item that was stored before the SDK saved it. The SDK cannot change a ``final`` one."""

    item: Item
    message_id: str
    final: bool = False
    saved: bool = False

    def matches(self, item: Item) -> bool:
        if self.final and "call_id" not in item:
            return item == self.item
        return _kind(item) == _kind(self.item)


@dataclass
class Response:
    """A whole response of the model."""

    items: list[Item]
    usage: Usage
    source: Source
    agent: str


class Ledger:
    """Implements the SDK's ``Session`` for one run."""

    session_settings = None

    def __init__(self, run: Run) -> None:
        self.session_id = run.session_id
        self.run = run
        #: Each item that is not stored as the SDK has it, with what is stored in its place.
        self.changed: list[tuple[Item, list[Item]]] = []
        #: Whether the SDK's state may hold what a guard or an erasure took out. It is not stored.
        self.is_redacted = False
        #: The response that waits for the SDK to accept it, while viewers still see a draft.
        self.held: Response | None = None
        #: The ids of the calls that the SDK has stopped for. It starts those only once approved.
        self.asked: set[str] = set()
        self._reply: RunReply | None = None
        self._early: list[_Early] = []
        self._prompt_ids: set[str] = set()
        self._asks_to_continue = False

    async def snapshot(self) -> ImmutableState:
        return await self.run.call(lambda turn: turn.snapshot())

    async def load(self, messages: Sequence[Message], limit: int | None = None) -> list[Item]:
        return await self.run.call(_load, messages, limit)

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The first call leaves out the prompt, which the SDK has as its input."""
        hidden, self._prompt_ids = self._prompt_ids, set()
        messages = [m for m in readable((await self.snapshot()).messages) if m.id not in hidden]
        items = await self.load(messages, limit)
        if self._asks_to_continue:
            self._asks_to_continue = False
            items.append({"role": "user", "content": _CONTINUE})
        return items

    async def add_items(self, items: list[Any]) -> None:
        if self.held and {*map(_kind, items)} & {*map(_kind, self.held.items)}:
            await self.store_held()
        elif self.held is None:
            self.cut_reply()
        found = [self._claim(item) for item in items]
        edits = {}
        for item, early in zip(items, found, strict=True):
            if early and not early.final and early.item != item:
                early.item, edits[early.message_id] = item, early
        groups = {id: [e.item for e in self._early if e.message_id == id] for id in edits}

        def save(state: AppState) -> list[tuple[list[Item], Message]]:
            written = [(group, _rewrite(state, id, group)) for id, group in groups.items()]
            results = []
            for item, early in zip(items, found, strict=True):
                if early is None:
                    written.append(([item], _add(state, item)))
                if item.get("type") in _OUTPUTS:
                    results.append(early.message_id if early else written[-1][1].id)
            _note_order(state, results)
            return written

        for given, stored in await self.run.update(save):
            self._compare(given, stored)

    async def pop_item(self) -> Any:
        """The SDK pops only from a conversation on a server, and clears only when it compacts."""
        raise NotImplementedError

    async def clear_session(self) -> None:
        raise NotImplementedError

    def _claim(self, item: Item) -> _Early | None:
        early = next((e for e in self._early if not e.saved and e.matches(item)), None)
        if early is not None:
            early.saved = True
        return early

    async def add_prompt(self, items: Sequence[Any]) -> list[Item]:
        """Store the run's input, and return it as the guards left it."""
        stored = await self.run.update(lambda state: [add_item(state, item) for item in items])
        return await self.take_prompt(stored)

    async def take_prompt(self, messages: Sequence[Message]) -> list[Item]:
        """Use messages that are stored as the run's input."""
        self._prompt_ids = {message.id for message in messages}
        for message in messages:
            self._early += [_Early(item, message.id) for item in await self.load([message])]
        return [dict(early.item) for early in self._early]

    def ask_to_continue(self) -> None:
        """End the history with a request, which is not stored, to finish a cut-off reply."""
        self._asks_to_continue = True

    def adopt(self, replies: Iterable[Message]) -> None:
        """Start again from a step that is stored, and that the SDK may save once more."""
        self._early = [_Early(item, m.id, final=True) for m in replies for item in bare_items([m])]

    async def check(self, call_ids: Iterable[str]) -> list[ToolCall | None]:
        """Apply the rules to calls, and close those whose arguments cannot be read.

        Starting such a call is what closes it, and the SDK takes no refusal once it starts a tool.
        """
        records = [await check for check in [self.run.check_tool(id) for id in call_ids]]
        return [
            await self.run.start_tool(record.call.id)
            if record and record.result is None and record.call.input_error
            else record
            for record in records
        ]

    async def keep_result(self, state: ImmutableState, record: ToolCall) -> None:
        """Give the model the result that a call has, whatever the SDK makes of it."""
        message = state.find_message(record.result_message_id or "")
        for item in await self.load(readable([message]) if message else []):
            if item.get("call_id") == record.call.id:
                self._early.append(_Early(item, record.result_message_id or "", final=True))
                self.changed.append((item, [item]))

    async def add_result(self, item: Item, is_error: bool) -> None:
        message = _result_of(item, "error" if is_error else None)
        stored = await self.run.update(lambda state: put_message(state, message))
        self._early.append(_Early(item, stored.id))
        self._compare([item], stored)

    def reply(self, source: Source) -> RunReply:
        """Return the open reply, having begun one if there was none."""
        if self._reply is None:
            self._reply = self.run.reply(provider=source.provider, model=source.model)
        return self._reply

    def cut_reply(self) -> None:
        """Keep what has streamed of a response that will not be finished."""
        if self._reply is not None:
            self._reply.end()
            self._reply = None

    def hold(self, response: Response) -> None:
        self.held, self._early = response, []

    async def store_held(self) -> None:
        response, self.held = self.held, None
        if response is None:
            return
        messages = messages_of(response.items)
        groups = [[item] for item in response.items] if len(messages) > 1 else [response.items]
        if not messages or messages[0].role != "assistant":
            messages, groups = [Message.assistant([]), *messages], [[], *groups]
        first, *others = [
            m.replace(source=response.source, extra={**m.extra, AGENT: response.agent})
            if m.role == "assistant"
            else m
            for m in messages
        ]
        reply, self._reply = self.reply(response.source), None
        stored = [await reply.end(first.replace(usage=response.usage, stop_reason="completed"))]
        if others:
            stored += await self.run.update(lambda state: [put_message(state, m) for m in others])
        for items, message in zip(groups, stored, strict=False):
            if message is not None:
                self._early += [_Early(item, message.id) for item in items]
                self._compare(items, message)

    async def drop_held(self) -> None:
        """Drop a response that the SDK has not accepted. Its usage still counts."""
        response, reply, self.held, self._reply = self.held, self._reply, None, None
        usage = response.usage if response else None
        if reply is not None:
            await reply.end(Message.assistant([], usage=usage))
        elif usage is not None:
            await self.run.update(lambda state: state.record_usage(usage))

    async def take_back(self) -> None:
        """After a guardrail has tripped, remove what was stored of the step and not saved.

        Calls stay if one of them has started, because the model must know what it has done.
        """
        await self.drop_held()
        early = [e for e in self._early if not e.final]

        def remove(state: AppState) -> None:
            for id in dict.fromkeys(e.message_id for e in early if not e.saved):
                message = state.find_message(id)
                if message is None or message.role != "assistant":
                    continue
                own = [e for e in early if e.message_id == id]
                calls = [state.tool_calls[call.key] for call in message.tool_calls]
                if any(e.saved for e in own) or any(c.status != "pending" for c in calls):
                    kept = [e.item for e in own if e.saved or "role" not in e.item]
                    _rewrite(state, id, kept)
                else:
                    state.remove_message(id)

        await self.run.update(remove)

    async def end_handoff(self, agent: str) -> None:
        """Remove what a handoff's filter has kept the SDK from saving.

        The step stays whole if a function ran in it or it was resumed, and the handoff then gets
        its usual result.
        """
        early = list(self._early)
        if all(e.saved for e in early):
            return

        def settle(state: AppState) -> None:
            replies = [state.find_message(id) for id in dict.fromkeys(e.message_id for e in early)]
            step = [m for m in replies if m is not None and m.role == "assistant"]
            calls = [state.tool_calls[call.key] for m in step for call in m.tool_calls]
            unanswered = [record.call for record in calls if record.status == "pending"]
            if len(unanswered) < len(calls) or any(e.final for e in early):
                for call in unanswered[:1]:  # The SDK takes the first of several handoffs.
                    output = json.dumps({"assistant": agent})
                    _add(state, {"type": _OUTPUTS[0], "call_id": call.id, "output": output})
                for call in unanswered[1:]:
                    abandon_call(state, call)
                return
            for message in step:
                if kept := [e.item for e in early if e.message_id == message.id and e.saved]:
                    _rewrite(state, message.id, kept)
                else:
                    state.remove_message(message.id)

        await self.run.update(settle)

    def _compare(self, items: list[Item], stored: Message) -> None:
        kept = bare_items([stored])
        if len(kept) == len(items):
            pairs = [(item, [new]) for item, new in zip(items, kept, strict=True)]
        else:
            pairs = [(item, [] if place else kept) for place, item in enumerate(items)]
        self.is_redacted |= kept != items
        self.changed = [pair for pair in self.changed if not any(_same(pair[0], i) for i in items)]
        self.changed += [(item, new) for item, new in pairs if new != [item]]

    def as_stored(self, items: list[Any]) -> list[Any]:
        """Return the model's input with each item as the transcript has it."""
        if not self.changed:
            return items
        return [
            new
            for item in items
            for new in next((kept for old, kept in self.changed if _same(old, item)), [item])
        ]


async def _load(turn: Turn, messages: Sequence[Message], limit: int | None) -> list[Item]:
    return await load_items(turn.session, messages, limit, MAX_BYTES)


def _kind(item: Item) -> tuple[object, ...]:
    return item.get("role") or item.get("type"), item.get("call_id")


def _same(one: Item, other: Item) -> bool:
    return _kind(one) == _kind(other) if one.get("call_id") else one == other


def _result_of(item: Item, error_type: str | None) -> Message:
    message = from_item(item)
    if error_type is None or not message.tool_results:
        return message
    (result,) = message.tool_results
    return message.replace(content=result.replace(is_error=True, error_type=error_type))


def _add(state: AppState, item: Item) -> Message:
    record = find_call(state, item.get("call_id", "")) if item.get("type") in _OUTPUTS else None
    if record is None:
        return add_item(state, item)
    # A call that was asked about, and has an output with no start, was rejected in the SDK's way.
    is_rejected = record.status in ("asking", "allowed")
    return put_message(state, _result_of(item, "denied" if is_rejected else None))


def _rewrite(state: AppState, message_id: str, items: list[Item]) -> Message:
    old = state.messages[state.index_of(message_id)]
    new = messages_of(items)
    if len(new) != 1 or new[0].role != old.role:
        return old
    return put_message(
        state, old.replace(content=new[0].content, extra={**old.extra, **new[0].extra})
    )


def _note_order(state: AppState, ids: list[str]) -> None:
    """Results are stored as their tools finish. The SDK has an order of its own for them."""
    if len(ids) > 1 and ids != sorted(ids, key=state.index_of):
        first = state.messages[state.index_of(ids[0])]
        if not first.erased:
            state.replace_message(first.replace(extra={**first.extra, ORDER: ids}))
