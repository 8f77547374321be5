"""The demo's tools. They reach no network: the weather, sights and booking are made up."""

import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from statebus import AppState, Task, current_tool
from statebus.cli._demo._arithmetic import calculate

#: Seconds for each tool.
TIMEOUT = 2.0
_SKIES = ("clear", "breezy", "overcast", "bright after early rain")
_SIGHTS = ("the old town", "the covered market", "the botanical garden", "the museum of maps")


async def get_weather(city: str) -> str:
    async with _task(f"Check the weather in {city}"):
        await current_tool().turn.set_variable("city", city)
        await anyio.sleep(0.7)
    return f"It will be {_SKIES[_number(city) % 4]} in {city}, at {14 + _number(city) % 12} °C."


async def find_sights(city: str) -> list[str]:
    async with _task(f"Find things to see in {city}"):
        await anyio.sleep(0.5)
    return [_SIGHTS[(_number(city) + n) % 4] for n in range(2)]


async def check_trams(city: str) -> None:
    """Never answers, to show a timeout."""
    async with _task(f"Look up the trams of {city}"):
        await anyio.sleep_forever()


async def book_table(city: str, time: str, guests: int) -> str:
    async with _task(f"Book dinner in {city}"):
        await anyio.sleep(0.3)
        booking = {"city": city, "time": time, "guests": guests}
        await current_tool().turn.set_variable("booking", booking)
    return f"a table for {guests} at {time} (a pretend one)"


async def remember(note: str) -> str:
    await current_tool().turn.update(
        lambda state: state.set_variable("notes", [*state.variables.get("notes", ()), note])
    )
    return f"Noted: “{note}”. It is in the `notes` variable, and will be after a restart too."


def recall() -> str:
    notes = "".join(f"\n- {note}" for note in current_tool().variables.get("notes", ()))
    return f"You told me:\n{notes}" if notes else "I have no notes yet. Say “remember that …”."


TOOLS: dict[str, Callable[..., object]] = {
    tool.__name__: tool
    for tool in (get_weather, find_sights, check_trams, book_table, remember, recall, calculate)
}


def cancel_unfinished_tasks(state: AppState) -> None:
    """Give up the tasks of tools that timed out, were stopped or died with their process."""
    for task in state.tasks.values():
        if task.status == "in_progress":
            state.update_task(task.id, status="cancelled")


@asynccontextmanager
async def _task(title: str) -> AsyncIterator[None]:
    tool = current_tool()
    task = await tool.turn.add_task(Task(title, status="in_progress", owner=tool.call.name))
    yield
    await tool.turn.update_task(task.id, status="completed")


def _number(text: str) -> int:
    return zlib.crc32(text.encode())
