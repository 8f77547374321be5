"""Helpers for the tests of the engine, the agent loop and faults. None of them needs pytest."""

import asyncio
import collections
import contextlib
import gc
import inspect
import itertools
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import anyio
import anyio.to_thread

from statebus import ImmutableState, Message, StateBus, ToolUseBlock
from statebus.stores import Store, store_for

ROOT = Path(__file__).parent.parent.parent
LONG = os.environ.get("STATEBUS_LONG") == "1"
#: Seconds after which a wait counts as a hang, even on a loaded machine.
DEADLINE = 30


async def eventually(condition):
    """Wait until a plain or async function returns something true, and return that."""
    with anyio.fail_after(DEADLINE):
        while True:
            found = condition()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await anyio.sleep(0.002)


async def reached(session, test):
    """Return the first state of the session, from now on, that passes the test."""
    with anyio.fail_after(DEADLINE):
        async with session.watch(lambda state: state) as states:
            async for state in states:
                if test(state):
                    return state
    raise AssertionError("the feed ended first")


async def take(feed, count):
    with anyio.fail_after(DEADLINE):
        return [await anext(feed) for _ in range(count)]


async def together(*calls):
    """Run ``(fn, *args)`` tuples at once, and return what each returned or raised."""
    outcomes = [None] * len(calls)

    async def run(index, fn, *args):
        try:
            outcomes[index] = await fn(*args)
        except Exception as error:
            outcomes[index] = error

    async with anyio.create_task_group() as tasks:
        for index, call in enumerate(calls):
            tasks.start_soon(run, index, *call)
    return outcomes


def folded(session_id, events):
    state = ImmutableState(session_id)
    for event in events:
        state = state.apply(event)
    return state


async def reopened(target, session_id="s"):
    """Return the state as a new bus finds it."""
    async with StateBus(target) as bus:
        return await bus.session(session_id).snapshot()


def seqs(events):
    return [event.seq for event in events]


def counting(last, first=1):
    return list(range(first, last + 1))


def increment(state):
    state.set_variable("n", state.variables.get("n", 0) + 1)
    return state.variables["n"]


async def fill(session, count):
    """Store that many events in one write."""
    await session.update(lambda state: [increment(state) for _ in range(count)])


async def hand_over(session):
    """Leave the session waiting for an outside executor, and return the call."""
    message = Message.assistant([ToolUseBlock("rm", {}, id="c")])
    await session.add_message(message)
    [call] = message.tool_calls
    async with session.turn() as turn:
        await turn.submit_tool(call)
    return call


def collector(events):
    """Return an async handler that appends to a list."""

    async def collect(event):
        events.append(event)

    return collect


class Failures(list):
    """An ``on_error`` that keeps each ``(error, event)``."""

    def __call__(self, error, event):
        self.append((error, event))

    @property
    def kinds(self):
        return [type(error) for error, _ in self]


def resources():
    """Count what a leak would pile up."""
    gc.collect()
    return {
        "tasks": len(anyio.get_running_tasks()),
        "descriptors": len(os.listdir("/dev/fd")),
        "blocks": sys.getallocatedblocks(),
    }


class Gate:
    """Holds up whoever awaits a call of it, until it is opened."""

    def __init__(self):
        self.reached, self._open = anyio.Event(), anyio.Event()
        self.open = self._open.set

    async def __call__(self, *_):
        self.reached.set()
        await self._open.wait()


class Tapped(Store):
    """A real store with hooks, each awaited as ``hook(method_name)`` before or after every call."""

    def __init__(self, target=None):
        self.inner = store_for(target)
        self.calls = collections.Counter()
        self.before, self.after = [], []

    def hold(self, method, *, after=False):
        gate = Gate()

        async def hook(name):
            if name == method:
                await gate()

        (self.after if after else self.before).append(hook)
        return gate

    def fail(self, method, error, *, after=False, times=1):
        """Make the next calls raise, and return the list of the errors that are still to come."""
        errors = [error] * times

        async def hook(name):
            if name == method and errors:
                raise errors.pop()

        (self.after if after else self.before).append(hook)
        return errors


def _tap(name):
    async def method(self, *args):
        self.calls[name] += 1
        for hook in self.before:
            await hook(name)
        result = await getattr(self.inner, name)(*args)
        for hook in self.after:
            await hook(name)
        return result

    return method


for _name in (*Store.__abstractmethods__, "open", "close"):
    setattr(Tapped, _name, _tap(_name))
Tapped.__abstractmethods__ = frozenset()


def on_asyncio():
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


def ways_to_cancel():
    """A scope, asyncio's ``task.cancel()``, and the same just as the wait is over."""
    return ("scope", "task", "task, late") if on_asyncio() else ("scope",)


async def cancelled_at(way, point, fn):
    """Run ``fn()``, cancel it at that suspension, and return whether it had so many."""
    hit = []

    @types.coroutine
    def drive(cancel):
        coroutine = fn()
        resume, value = coroutine.send, None
        for count in itertools.count():
            try:
                request = resume(value)
            except StopIteration:
                return
            if count == point:
                hit.append(count)
                cancel()
            try:
                resume, value = coroutine.send, (yield request)
            except BaseException as error:
                resume, value = coroutine.throw, error
            if count == point and way == "task, late":
                resume, value = coroutine.throw, asyncio.CancelledError()

    async def in_task():
        await drive(asyncio.current_task().cancel if way == "task" else lambda: None)

    if way == "scope":
        with anyio.CancelScope() as scope:
            await drive(scope.cancel)
    else:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.create_task(in_task())
    return bool(hit)


async def at_every_await(attempt):
    """Call ``attempt(name, cut)`` for each way and point. ``await cut(fn)`` runs and cancels."""
    for way in ways_to_cancel():
        hits = []
        while all(hits):

            async def cut(fn, way=way, hits=hits):
                hits.append(await cancelled_at(way, len(hits), fn))

            with anyio.fail_after(DEADLINE):
                await attempt(f"{way} {len(hits)}", cut)


class Child:
    """Runs an async function of a module in another process, for the length of a ``with`` block."""

    def __init__(self, fn, *args, backend="asyncio"):
        script = (
            f"import anyio, {fn.__module__} as module\n"
            f"anyio.run(module.{fn.__name__}, *{args!r}, backend={backend!r})"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", script],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._process.__exit__(*exc_info)

    @property
    def is_running(self):
        return self._process.poll() is None

    async def line(self):
        with anyio.fail_after(2 * DEADLINE):
            line = await _in_thread(self._process.stdout.readline)
        assert line, f"the child ended early, with status {self._process.wait()}"
        return line.strip()

    async def output(self):
        """Return the remaining whole lines, once the child has ended."""
        with anyio.fail_after(4 * DEADLINE):
            return (await _in_thread(self._process.stdout.read)).split("\n")[:-1]

    async def result(self):
        lines = await self.output()
        assert self._process.wait() == 0
        return lines

    def release(self):
        """Let the child go on from `ready`."""
        self._process.stdin.write("\n")
        self._process.stdin.flush()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)


async def _in_thread(fn):
    return await anyio.to_thread.run_sync(fn, abandon_on_cancel=True)


async def ready():
    """In a child: say so, and wait to be released."""
    print("ready")
    if not await _in_thread(sys.stdin.readline):
        sys.exit("the parent has gone")


async def race(fn, argument_lists):
    """Start children, release them at the same moment, and return the lines that each printed."""
    with contextlib.ExitStack() as stack:
        backend = "asyncio" if on_asyncio() else "trio"
        children = [stack.enter_context(Child(fn, *a, backend=backend)) for a in argument_lists]
        for child in children:
            assert await child.line() == "ready"
        for child in children:
            child.release()
        return [await child.result() for child in children]
