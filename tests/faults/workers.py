"""The writer that is killed."""

import os

import anyio

from statebus import Message, StateBus
from tests.engine.support import increment

LEDGERS = ("left", "right")


def say(session_id, seq):
    os.write(1, f"{session_id} {seq}\n".encode())


def triple(state):
    state.add_message(Message.user("x" * (increment(state) % 7 * 1000)))
    state.set_variable("copy", state.variables["n"])
    return state.seq


async def keep_ledger(session):
    while True:
        say(session.id, await session.update(triple))


async def keep_talking(session):
    while True:
        async with session.turn() as turn:
            await turn.add_message(Message.user("Hello"))
            async with turn.reply() as reply:
                await reply.text("Looking ")
                await reply.text("it up")
                await reply.tool_call("search")
            await turn.run_tool(reply.tool_calls[0], lambda: "found")


async def write_for_ever(target):
    """Print the seq of each write that was acknowledged, and of each event that was shown."""
    print("starting")
    async with StateBus(target, lease=0.05) as bus, anyio.create_task_group() as tasks:
        bus.subscribe(lambda event: say(event.session_id, event.seq), session_id="chat")
        for name in LEDGERS:
            tasks.start_soon(keep_ledger, bus.session(name))
        tasks.start_soon(keep_talking, bus.session("chat"))
