"""A turn and a follower that stay open between the steps of a state machine."""

import contextlib

import anyio

from statebus import Snapshot
from statebus.errors import SessionDeleted, TurnLostError
from statebus.events import ContentErased
from tests.faults.logs import secrets_of
from tests.faults.model import secrets_in


class Failed(Exception):
    """What a turn's body raises on purpose."""


class Puppet:
    """Holds a turn in a task of its own, and runs there what it is given."""

    def __init__(self, turn):
        self.turn = turn
        self.reply = None
        self.started, self.ended = anyio.Event(), anyio.Event()
        self._called, self._job = anyio.Event(), None

    async def run(self):
        try:
            with anyio.CancelScope() as self.scope, contextlib.suppress(TurnLostError):
                async with self.turn:
                    await self._obey()
        except* Failed:
            pass
        finally:
            self.ended.set()

    async def _obey(self):
        async with anyio.create_task_group() as self.tools, contextlib.AsyncExitStack() as self._in:
            self.started.set()
            while self._job is not False:
                await self._called.wait()
                self._called = anyio.Event()
                await self._job()
            self.tools.cancel_scope.cancel()

    async def _do(self, fn):
        async def job():
            try:
                await fn()
            finally:
                done.set()

        done, self._job = anyio.Event(), job
        self._called.set()
        await done.wait()

    async def begin_reply(self, id):
        async def begin():
            self.reply = await self._in.enter_async_context(self.turn.reply(id=id))

        await self._do(begin)

    async def end_reply(self):
        await self._do(self._in.aclose)

    async def finish(self, error=None):
        async def leave():
            self._job = False
            if error is not None:
                raise error

        await self._do(leave)

    def start_tool(self, key, fn):
        """Run a tool in the background, and return the scope that it runs in."""
        scope = anyio.CancelScope()

        async def run():
            with scope, contextlib.suppress(TurnLostError):
                await self.turn.run_tool(key, fn)

        self.tools.start_soon(run)
        return scope


class Follower:
    """Keeps a copy of the state from a feed alone, as a browser would."""

    def __init__(self):
        self.copy, self._secrets = None, set()
        self._stack = contextlib.AsyncExitStack()

    async def connect(self, session):
        await self.disconnect()
        self._session = session
        feed = session.follow(after=self.copy.cursor if self.copy and self.copy.seq else None)
        self._feed = await self._stack.enter_async_context(feed)

    async def disconnect(self):
        await self._stack.aclose()

    async def reach(self, cursor):
        while self.copy is None or self.copy.cursor != cursor:
            try:
                item = await anext(self._feed)
            except SessionDeleted:
                await self.connect(self._session)
            else:
                self._take(item)
        return self.copy

    def _take(self, item):
        if isinstance(item, Snapshot):
            self.copy = item.state
            self._secrets |= secrets_of(item.state)
        else:
            # After an erasure, the copy is of no use until a snapshot replaces it.
            self.copy = None if type(item) is ContentErased else self.copy.apply(item)
            self._secrets |= secrets_in(item.to_dict())

    def take_secrets(self):
        """Return the secrets that the feed has given since the last call."""
        secrets, self._secrets = self._secrets, set()
        return secrets
