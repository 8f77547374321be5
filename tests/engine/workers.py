"""What the engine tests' child processes run."""

import anyio

from statebus import StateBus
from tests.engine.support import increment, ready


async def increment_in_tasks(target, tasks):
    async with StateBus(target) as bus:
        await ready()
        async with anyio.create_task_group() as group:
            for _ in range(tasks):
                group.start_soon(bus.session("s").update, increment)


async def create_and_write(target):
    await ready()
    async with StateBus(target) as bus:
        print(await bus.session("s").update(increment))


async def write_then_delete(target, count):
    async with StateBus(target) as bus:
        for _ in range(count):
            await bus.session("s").update(increment)
        await ready()
        await bus.session("s").delete()
