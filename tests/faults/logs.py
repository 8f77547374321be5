"""One session of the state machine: its model, and the checks of its log against that."""

import pytest

from statebus import ImmutableState, MessageWindow, Snapshot
from statebus.errors import NotFoundError
from statebus.events import ContentErased, Event, MessageAdded
from tests.faults.model import Model, secrets_in
from tests.loop.support import check_window


def secrets_of(state):
    """Return the secrets in all that a state can show."""
    ids = {id for message in state.messages for id in state.alternatives(message.id)}
    others = map(state.find_message, ids | {*state.alternatives(None)})
    messages = [*state.messages, *state.inbox, *others, state.draft, state.summary]
    results = [record.result for record in state.tool_calls.values()]
    calls = [record.call for record in state.tool_calls.values()]
    return secrets_in([one.to_dict() for one in (*messages, *calls, *results) if one])


def _content_of(record):
    """The memory store keeps events as they are."""
    return record.to_dict() if isinstance(record, Event) else bytes(record)


class Log:
    """``ancestors`` are the logs that it was forked from, and ``shared`` the seq at which."""

    def __init__(self, id, model=None, ancestors=(), shared=0):
        self.id, self.model = id, model or Model()
        self.ancestors, self.shared = ancestors, shared
        #: The model as it was at the end of some earlier steps, by seq.
        self.past = {}
        self._forget()

    def _forget(self):
        self.events, self.state = [], ImmutableState(self.id)
        self._in_events, self._in_records = set(), set()

    async def check(self, bus, cold, unnamed):
        """``cold`` is a bus that keeps nothing in memory. Returns the state."""
        session = cold.session(self.id)
        new = await session.history(after=self.state.seq)
        if is_rewritten := any(type(event) is ContentErased for event in new):
            await self.read_again(cold)
        else:
            await self._take(new, cold.store)
        model, state = self.model, await bus.session(self.id).snapshot()
        model.learn_ids([event.message.id for event in self.events if type(event) is MessageAdded])
        model.check(state, unnamed)
        assert self._in_events == self._in_records == model.secrets
        assert state == self.state
        if new:
            assert state == await session.snapshot()
            assert secrets_of(state) <= model.secrets
            check_window(state, MessageWindow(max_bytes=0))
            check_window(state, MessageWindow(8 + 5 * len(state.pinned), max_bytes=0))
        if is_rewritten:
            await self._check_past(bus.session(self.id), unnamed)
        return state

    async def read_again(self, cold):
        """Read the log from its start. Every event must have kept its place."""
        before = self.events
        self._forget()
        await self._take(await cold.session(self.id).history(), cold.store)
        kept = self.events[: len(before)]
        assert [(e.type, e.cursor, e.at) for e in kept] == [
            (e.type, e.cursor, e.at) for e in before
        ]

    async def _take(self, events, store):
        seq = self.state.seq
        for event in events:
            assert event.seq == self.state.seq + 1
            self.state = self.state.apply(event)
        self.events += events
        self._in_events |= secrets_in([event.to_dict() for event in events])
        while seq < self.state.seq:
            records = (await store.read(self.id, seq, 500)).records
            self._in_records |= secrets_in([_content_of(record) for _, record in records])
            seq += len(records)

    async def _check_past(self, session, unnamed):
        secrets = self.model.secrets
        for event in self.events:
            if event.type != "variable_changed":  # There may be a thousand, and none has a secret.
                state = await session.snapshot(event.seq)
                assert secrets_of(state) <= secrets
                if event.seq in self.past:
                    self.past[event.seq].check(state, unnamed)
        async with session.follow(after=0) as feed:
            for event in self.events:
                item = await anext(feed)
                while isinstance(item, Snapshot):
                    item = await anext(feed)
                assert item == event

    async def check_files(self, bus, contents):
        """``contents`` has the bytes of every file that any session has had, by its id."""
        session = bus.session(self.id)
        for id, content in contents.items():
            if id in self.model.readable:
                assert await session.read_attachment(id) == content
            else:
                with pytest.raises(NotFoundError, match="has no attachment"):
                    await session.read_attachment(id)
