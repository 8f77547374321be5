"""Rules of the state machine: a durable subscriber that comes and goes on either bus."""

import collections

from statebus.events import ContentErased, Event, SessionRemoved
from tests.engine.support import eventually
from tests.faults.machine import Machine, step
from tests.faults.model import secrets_in


class Subscriber(Machine):
    def __init__(self, *args):
        super().__init__(*args)
        self.has_subscribed = False
        #: By session and log: the first hearing of each event, and the notice of removal.
        self.received, self.notices = collections.defaultdict(list), {}
        #: The deleted logs that the subscriber must be told of start at this index.
        self.first_owed = 0
        self.unchecked, self.gone_before = [], {}

    async def hear(self, event):
        self.unchecked.append(event)

    @step()
    async def move_subscriber(self):
        """Stop it if it runs on this bus. Otherwise stop it on the other and start it here."""
        was_here = self.side in self.subscriptions
        while self.subscriptions:
            self.subscriptions.popitem()[1].close()
        if was_here:
            return
        if not self.has_subscribed:
            self.has_subscribed, self.first_owed = True, len(self.deleted)
        types = Event, ContentErased, SessionRemoved
        self.subscriptions[self.side] = self.bus.subscribe(self.hear, *types, durable=self.id)

    async def compare(self):
        await super().compare()
        if self.subscriptions:
            await eventually(self.has_heard_everything)
            for log in self.logs:
                self.check_heard(log)
        self.take_events()
        self.gone_before = {key_of(log): set(log.model.gone) for log in self.logs}

    async def has_heard_everything(self):
        for side in self.subscriptions:
            await self.buses[side].drain()
        self.take_events()
        for log in self.deleted[self.first_owed :]:
            if (notice := self.notices.get(key_of(log))) is None:
                return False
            assert len(self.received[key_of(log)]) + notice.missed >= log.state.seq
        return all(len(self.received[key_of(log)]) >= log.state.seq for log in self.logs)

    def take_events(self):
        events, self.unchecked = self.unchecked, []
        for event in events:
            key = event.session_id, event.log_id
            if not event.session_id.startswith(self.id):
                continue  # It is the copy that one step makes, restores and deletes.
            if type(event) is SessionRemoved:
                self.notices[key] = event
                continue
            assert key not in self.notices
            assert event.seq <= len(self.received[key]) + 1
            assert not secrets_in(event.to_dict()) & self.gone_before.get(key, set())
            if event.seq > len(self.received[key]):
                self.received[key].append(event)

    def check_heard(self, log):
        heard = self.received[key_of(log)]
        assert [(e.type, e.cursor, e.at) for e in heard] == [
            (e.type, e.cursor, e.at) for e in log.events
        ]
        assert all(event.copied for event in heard[: log.shared])
        assert not any(event.copied for event in heard[-1 if log.shared else 0 :])

    async def clean_up(self):
        for subscription in self.subscriptions.values():
            subscription.close()
        self.subscriptions.clear()
        if self.has_subscribed:
            await self.bus.subscriber(self.id).remove()
        await super().clean_up()


def key_of(log):
    return log.id, log.events[0].log_id if log.events else ""
