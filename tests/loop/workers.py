"""What the agent loop tests' child processes run."""

import functools
import itertools

import anyio

from statebus import Message, Rule, StateBus
from statebus.errors import TurnLostError
from tests.engine.support import ready
from tests.loop.support import asked

#: Short, so that a dead child's session is soon free.
LEASE = 0.15


async def three_calls(session, ran):
    """A finishes, B runs for ever, and C awaits approval."""

    async def tool(name):
        ran(name)
        if name == "B":
            await anyio.sleep_forever()
        return f"{name} is done"

    await session.set_permissions(rules=[Rule("ask", "C")])
    async with session.turn() as turn, anyio.create_task_group() as tasks:
        for call in await asked(turn, "A", "B", "C"):
            tasks.start_soon(turn.run_tool, call, functools.partial(tool, call.name))
    return turn


async def hold_three_calls(target, lease=LEASE):
    async with StateBus(target, lease=lease) as bus:
        print((await three_calls(bus.session("s"), print)).cancelled)


async def stream_for_ever(target):
    async with StateBus(target, lease=LEASE) as bus, bus.session("s").turn() as turn:
        await turn.add_message(Message.user("Count"))
        await turn.set_variable("scratch", 1, scope="turn")
        async with turn.reply() as reply:
            for number in itertools.count():
                await reply.text(f"{number} ")
                await anyio.sleep(0.002)


async def run_turns(target, name, count):
    async with StateBus(target) as bus:
        await ready()
        for number in range(count):
            async with bus.session("s").turn(id=f"{name} {number}") as turn:
                await turn.add_message(Message.user(turn.id))
                async with turn.reply() as reply:
                    await reply.text(turn.id)


async def write_when_released(target):
    async with StateBus(target, lease=LEASE) as bus, bus.session("s").turn() as turn:
        await ready()
        try:
            await turn.add_message(Message.user("from the past"))
        except TurnLostError:
            print("lost")


async def approve_and_execute(target, key):
    async with StateBus(target) as bus:
        session = bus.session("s")
        await session.approve(key)
        async with session.watch(lambda state: state.tool_calls[key].status) as seen:
            while await anext(seen) != "submitted":
                pass
        await session.finish_tool(key, {"from": "outside"})
