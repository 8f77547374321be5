"""The writers and the subscribing workers that are killed, and the journal that they all keep."""

import contextlib
import json
import os
import random
from typing import NamedTuple

import anyio

from statebus import Message, StateBus, Usage, errors
from statebus.events import Event, MessageAdded, SessionRemoved
from statebus.plugins import Catalog
from tests.engine.support import ready

SESSIONS = [f"s{n}" for n in range(16)]
LEASE = 1.0
_OUTAGES = errors.StoreUnavailableError, errors.CommitUnknownError
_LOST_RACES = (
    errors.ConflictError,
    errors.NotFoundError,
    errors.SessionBusyError,
    errors.SessionDeleted,
    errors.TurnLostError,
)


class Fact(NamedTuple):
    """What matters of one event. For a notice, ``seq`` is the log's last and ``missed`` is set."""

    session_id: str
    log_id: str
    seq: int
    type: str
    copied: bool = False
    message_id: str | None = None
    tokens: int = 0
    missed: int | None = None

    @classmethod
    def of(cls, event):
        fact = cls(event.session_id, event.log_id, event.seq, event.type)
        if isinstance(event, SessionRemoved):
            return fact._replace(missed=event.missed)
        if isinstance(event, MessageAdded) and event.message.usage:
            fact = fact._replace(message_id=event.message.id)
        tokens = event.spent.total_tokens if getattr(event, "spent", None) else 0
        return fact._replace(copied=event.copied, tokens=tokens)


class Journal:
    """A file that every process adds whole lines to, in the order in which things happen."""

    def __init__(self, path):
        self._path = path
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @property
    def size(self):
        return os.fstat(self._file).st_size

    def close(self):
        os.close(self._file)

    def note(self, kind, *details):
        # A kill can cut a line short, so each begins with a line break too.
        os.write(self._file, f"\n{json.dumps([kind, *details])}\n".encode())

    def failed(self, error, event):
        if not isinstance(error, _OUTAGES):
            self.note("error", repr(error))

    def read(self, wanted):
        with open(self._path) as file:
            lines = [
                line for line in file if line.startswith(f'["{wanted}"') and line[-2:] == "]\n"
            ]
        return [json.loads(line)[1:] for line in lines]


@contextlib.asynccontextmanager
async def opened(make_bus):
    """Open a bus as soon as the server is back."""
    async with contextlib.AsyncExitStack() as stack:
        bus = None
        while bus is None:
            try:
                bus = await stack.enter_async_context(make_bus())
            except _OUTAGES:
                await anyio.sleep(0.1)
        yield bus


async def add(session, chance):
    await session.add_message(Message.assistant("Done", usage=Usage(chance.randint(1, 999), 1)))


async def talk(session, chance):
    async with session.turn() as turn:
        await turn.add_message(Message.user("Hello"))
        async with turn.reply() as reply:
            await reply.text("Looking ")
            await reply.usage(Usage(chance.randint(1, 999), 2))
            await anyio.sleep(chance.uniform(0, 0.1))
            await reply.text("it up")


async def keep_writing(bus, journal):
    chance = random.Random()
    while True:
        session, roll = bus.session(chance.choice(SESSIONS)), chance.random()
        with contextlib.suppress(*_OUTAGES, *_LOST_RACES):
            if roll < 0.06:
                for event in await session.history():
                    journal.note("stored", *Fact.of(event))
                await session.delete()
                if chance.random() < 0.7:
                    await bus.session(chance.choice(SESSIONS)).fork(session.id)
            elif roll < 0.08:
                await session.reset()
            else:
                await (talk if roll < 0.2 else add)(session, chance)
        await anyio.sleep(chance.uniform(0, 0.05))


async def write(target, path, catch_up_timeout):
    """Note each event that this worker commits. It ends if the test's process does."""
    journal = Journal(path)
    options = {"lease": LEASE, "catch_up_timeout": catch_up_timeout, "on_error": journal.failed}
    async with (
        opened(lambda: StateBus(target, **options)) as bus,
        anyio.create_task_group() as tasks,
    ):
        bus.subscribe(lambda event: journal.note("stored", *Fact.of(event)))
        for _ in range(3):
            tasks.start_soon(keep_writing, bus, journal)
        await ready()


async def listen(target, path, catalog):
    """Share the work of a subscriber that notes all that it hears, and of a catalog."""
    journal = Journal(path)

    async def hear(event):
        journal.note("heard", *Fact.of(event))

    def make_bus():
        bus = StateBus(target, plugins=[Catalog(catalog)], lease=LEASE, on_error=journal.failed)
        bus.subscribe(hear, Event, SessionRemoved, durable="journal", concurrency=4)
        return bus

    async with opened(make_bus):
        await ready()
