"""Worker processes, and the scripted agent that they run.

The text of a message names what the agent does about it. Each process notes what it does in a
journal, outside the store, as ``[kind, pid, session id, message id]``.
"""

import contextlib
import multiprocessing
import os
import random
import signal
from pathlib import Path

import anyio

from statebus import Message, StateBus, current_tool
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from statebus.plugins import Worker
from tests import provider_rules
from tests.engine.support import DEADLINE, eventually
from tests.faults.crowd import Journal

# These tests start hundreds of processes, which one clean process forks with its imports done.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [__name__, "anyio._backends._asyncio", "statebus.stores.postgres", "statebus.stores.redis"]
)


def answer_to(message_id):
    return f"Here is the whole answer to {message_id}."


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


class Agent:
    """Calls the tool that a message names, if there is one, and then answers word by word.

    A reply or the tool ``work`` takes about ``pace`` seconds.
    """

    def __init__(self, folder, pace):
        self.folder, self.pace = folder, pace
        self.journal = Journal(folder / "journal")
        self.tools = {
            "work": self.work,
            "hold": self.hold,
            "hold_safely": self.hold,
            "delegate": self.delegate,
            "crash_in_tool": self.crash,
            "crash_in_safe_tool": self.crash,
        }

    async def run(self, turn):
        state = await turn.snapshot()
        if state.run_id == "crash_at_once":
            await self.crash(turn.session.id, state.run_id)
        safe = ["hold_safely", "crash_in_safe_tool"]
        async for window in turn.steps(self.tools, retry_safe=safe, system="Be brief."):
            provider_rules.check_anthropic(anthropic.to_request(window))
            provider_rules.check_gemini(gemini.to_request(window))
            provider_rules.check_openai_chat(openai_chat.to_request(window))
            provider_rules.check_openai_responses(openai_responses.to_request(window))
            await self.model(turn, window)

    async def model(self, turn, window):
        start = max(n for n, message in enumerate(window) if message.source.kind == "user")
        asked, since = window[start], window[start + 1 :]
        about = {"session": turn.session.id, "message": asked.id}
        has_run = any(r.error_type != "not_run" for one in since for r in one.tool_results)
        if asked.text in self.tools and (not has_run or asked.text == "crash_in_tool"):
            async with turn.reply() as reply:
                await reply.tool_call(asked.text, about)
            return
        said = "".join(message.text for message in since if message.role == "assistant")
        with self.noting("reply", **about):
            async with turn.reply() as reply:
                for word in answer_to(asked.id).removeprefix(said).replace(" ", "\0 ").split("\0"):
                    await reply.text(word)
                    if word and asked.text == "crash_in_reply":
                        await eventually(lambda: _has_stored_text(turn.session))
                        await self.crash(**about)
                    await anyio.sleep(self.pace / 7)

    @contextlib.contextmanager
    def noting(self, kind, session, message):
        self.journal.note(kind, os.getpid(), session, message)
        try:
            yield
        except anyio.get_cancelled_exc_class():
            self.journal.note(f"{kind} cancelled", os.getpid(), session, message)
            raise
        self.journal.note(f"{kind} done", os.getpid(), session, message)

    async def work(self, session, message):
        with self.noting("tool", session, message):
            await anyio.sleep(self.pace * random.uniform(0.5, 1.5))
        return f"receipt {message}"

    async def hold(self, session, message):
        with self.noting("tool", session, message):
            while not (self.folder / f"release {session}").exists():
                await anyio.sleep(0.02)
        return f"receipt {message}"

    async def delegate(self, session, message):
        with self.noting("tool", session, message):
            child = await current_tool().child_session({"agent": "helper"})
            await child.send(Message.user("hold", id="task"))
            await child.send(Message.user("hold", id="queued task"))
            return (await child.answered()).messages[-1].text

    async def crash(self, session, message):
        self.journal.note("crash", os.getpid(), session, message)
        crash()


async def _has_stored_text(session):
    return (await session.history())[-1].type == "reply_delta"


async def _end_with_parent():
    await anyio.wait_readable(multiprocessing.parent_process().sentinel)
    crash()


async def _serve(target, folder, pace, lease, options):
    agent = Agent(Path(folder), pace)
    worker, journal = Worker(agent.run, **options), agent.journal
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_end_with_parent)
        async with StateBus(target, plugins=[worker], lease=lease, on_error=journal.failed):
            with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
                journal.note("ready", os.getpid())
                await anext(signals)
            journal.note("leaving", os.getpid())
        tasks.cancel_scope.cancel()


def _main(*args):
    anyio.run(_serve, *args)


class Fleet:
    """The workers of one store, for the length of a ``with`` block. No agent may raise in it."""

    def __init__(self, target, folder, *, pace=0.0, lease=15, **options):
        folder.mkdir(exist_ok=True)
        self._folder, self._args, self._options = folder, (target, folder, pace, lease), options
        self.journal = Journal(folder / "journal")
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in list(self.workers):
            self.kill(worker)
        self.journal.close()
        assert self.journal.read("error") == []

    def launch(self, **options):
        worker = _PROCESSES.Process(target=_main, args=(*self._args, self._options | options))
        worker.start()
        self.workers.append(worker)
        return worker

    async def start(self, **options):
        worker = self.launch(**options)
        await eventually(lambda: [worker.pid] in self.journal.read("ready"))
        return worker

    def kill(self, worker):
        worker.kill()
        worker.join(DEADLINE)
        self.workers.remove(worker)
        assert worker.exitcode == -signal.SIGKILL, "a worker ended by itself"

    async def terminate(self, worker):
        """Send SIGTERM, and return once the worker has begun to drain."""
        worker.terminate()
        await eventually(lambda: [worker.pid] in self.journal.read("leaving"))

    async def exited(self, worker):
        await eventually(lambda: not worker.is_alive())
        self.workers.remove(worker)
        assert worker.exitcode == 0

    async def replace_the_dead(self):
        while True:
            for worker in [worker for worker in self.workers if not worker.is_alive()]:
                self.kill(worker)
                self.launch()
            await anyio.sleep(0.02)

    def release(self, session_id):
        """Let the tools that hold in this session return."""
        (self._folder / f"release {session_id}").touch()

    def noted(self, kind):
        return [tuple(row) for row in self.journal.read(kind)]

    def unfinished(self, kind):
        """Return the replies or the tools that have begun and not ended."""
        return {*self.noted(kind)} - {*self.noted(f"{kind} done")}

    async def has_noted(self, kind, count=1):
        await eventually(lambda: len(self.noted(kind)) >= count)
