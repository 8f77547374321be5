"""Filling a catalog with 100,000 messages, and searching them, on SQLite and PostgreSQL.

The sessions are support chats over 100 days, with tool calls, usage and some Chinese. The searches
run straight after the filling, on tables that nobody has analysed or tuned.
"""

import asyncio
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from benchmarks._measure import Row, database, expect, interleave, now, row, rows, texts
from benchmarks._targets import Target
from statebus import AppState, Message, Source, StateBus, ToolUseBlock, Usage
from statebus.plugins import Catalog
from tests.servers import Postgres

_DATABASES = ("SQLite", "PostgreSQL")
_FILLING = "A catalog catching up"
_SEARCH = "{}, a search of 100,000 messages"
_START = datetime(2025, 1, 1, tzinfo=UTC)
_MODEL = Source("model", provider="openai", model="gpt-4o")
_HAN = [chr(0x4E00 + n) for n in range(2000)]
_LENGTH = 20

_RANKED = [word for word, _ in Counter(" ".join(texts(1000)).split()).most_common()]
_COMMON, _MIDDLING, _RARE = _RANKED[0], _RANKED[500], "order3"
_QUERIES: dict[str, tuple[str, dict[str, Any]]] = {
    "the commonest word": (_COMMON, {}),
    "the 500th word": (_MIDDLING, {}),
    "a word of one session": (_RARE, {}),
    "three words": (" ".join(_RANKED[n] for n in (0, 10, 50)), {}),
    "two Chinese characters": ("退款", {}),
    "the commonest word, for one user of 500": (_COMMON, {"where": {"user": "user-3"}}),
    "the commonest word, for half the sessions": (_COMMON, {"where": {"plan": "plan-1"}}),
    "the commonest word, in a tool's results": (_COMMON, {"role": "tool", "tool": "tool-3"}),
    "the commonest word, on the first day": (_COMMON, {"until": _START + timedelta(1)}),
    "the 500th word, for half the sessions": (_MIDDLING, {"where": {"plan": "plan-1"}}),
    "a word of one session, for half the sessions": (_RARE, {"where": {"plan": "plan-1"}}),
}
TARGETS = [
    *(
        Target(f"{_SEARCH.format(name)}: {query}", (_SEARCH.format(name), query), must=50)
        for name in _DATABASES
        for query in _QUERIES
    ),
    *(
        Target(f"{_FILLING}, {name}", (_FILLING, name), aim=10_000, at_least=True)
        for name in _DATABASES
    ),
]


def run(tiny: bool) -> list[Row]:
    with database() as path, Postgres() as server:
        stores = zip(_DATABASES, (str(path), server.url()), strict=True)
        return [found for name, store in stores for found in asyncio.run(_run(name, store, tiny))]


async def _run(name: str, store: str, tiny: bool) -> list[Row]:
    async def sample(query: str, filters: dict[str, Any]) -> float:
        start = now()
        hits = await catalog.search(query, **filters)
        seconds = now() - start
        expect(f"that {query!r} with {filters} is found", bool(hits) or tiny, True)
        return seconds * 1e3

    sessions = 10 if tiny else 100_000 // _LENGTH
    events = await _write(store, sessions)
    catalog, start = Catalog(), now()
    async with StateBus(store, plugins=[catalog]) as bus:
        await bus.drain()
        rate = events / (now() - start)
        expect("the lag", [info.lag for info in await bus.subscribers()], [0])
        expect("priced calls", (await catalog.usage())[0].unpriced_calls, 0)
        expect("model calls", (await catalog.usage())[0].calls, sessions * _LENGTH // 2)
        subjects = {label: partial(sample, *query) for label, query in _QUERIES.items()}
        samples = await interleave(subjects, 1 if tiny else 11)
    return [row(_FILLING, name, "events/s", [rate]), *rows(_SEARCH.format(name), "ms", samples)]


async def _write(store: str, sessions: int) -> int:
    """Store the sessions, and return how many events they have."""
    lines, numbers = texts(sessions * _LENGTH), iter(range(sessions))

    async def write() -> int:
        events = 0
        for n in numbers:
            at = _START + timedelta(100 * n / sessions)
            chat = partial(_chat, n, at, lines[n * _LENGTH : (n + 1) * _LENGTH])
            events += await bus.session(f"session-{n}").update(chat)
        return events

    async with StateBus(store) as bus:
        return sum(await asyncio.gather(*(write() for _ in range(50))))


def _chat(n: int, start: datetime, lines: list[str], state: AppState) -> int:
    """Add rounds of a short question, a call, its result and an answer."""
    rng = random.Random(n)
    state.set_metadata(user=f"user-{n % 500}", plan=f"plan-{n % 2}", title=lines[0][:40])
    for first in range(0, _LENGTH, 4):
        question, argument, result, answer = lines[first : first + 4]
        question = question[:150]
        if n % 10 == 0:
            question = "".join(rng.choices(_HAN, k=40)) + "退款"
        at = start + timedelta(seconds=first)
        usage = Usage(rng.randrange(500, 5000), rng.randrange(20, 200))
        by_model: dict[str, Any] = {"source": _MODEL, "usage": usage, "timestamp": at}
        call = ToolUseBlock(f"tool-{rng.randrange(8)}", {"id": f"order{n}", "q": argument[:60]})
        asking = Message.assistant([call], **by_model)
        state.add_message(Message.user(question, timestamp=at))
        state.add_message(asking)
        state.add_message(Message.tool_result(asking.tool_calls[0], result, timestamp=at))
        state.add_message(Message.assistant(answer, **by_model))
    return state.seq
