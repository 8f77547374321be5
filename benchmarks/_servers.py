"""The measurements that PostgreSQL and Redis share."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks._follower import P99, RATE, follower, latency
from benchmarks._logs import Opener, append_rate, statebus
from benchmarks._measure import US, Row, async_micros, expect, interleave, row, rows, texts
from benchmarks._targets import Target
from statebus import StateBus

_FEW, _MANY = "1,000 sessions", "100,000 sessions"
_SOME, _CROWD = "100 followers", "1,000 followers"
_PAGES = {"a page of 50": None, "a page of 50 by metadata": {"user": "user-3"}}
_PAGE = 50


@dataclass(frozen=True)
class Suite:
    """``clients(server)`` counts the server's connections, apart from the one that asks."""

    title: str
    peer_name: str
    peer: Opener
    clients: Callable[[Any], int]

    @property
    def _appends(self) -> str:
        return f"{self.title}, durable appends, 100 sessions"

    @property
    def _following(self) -> str:
        return f"{self.title}, to a follower in another process at 1,000 events a second"

    @property
    def _connections(self) -> str:
        return f"{self.title}, connections"

    def targets(self) -> list[Target]:
        def ratio(work: str, subject: str, base: str, **bounds: Any) -> Target:
            label = f"{work}, {subject} against {base}".replace(f"{US} ", "")
            return Target(label, (work, subject), (work, base), **bounds)

        following = self._following
        return [
            ratio(self._appends, US, self.peer_name, must=3, at_least=True),
            Target(f"{following}, p99", (following, P99), must=20),
            Target(
                f"{self.title}, the rate held meanwhile", (following, RATE), must=950, at_least=True
            ),
            *(ratio(f"{self.title}, {page}", _MANY, _FEW, must=2) for page in _PAGES),
            ratio(self._connections, _CROWD, _SOME, must=1),
        ]

    async def run(self, server: Any, tiny: bool) -> list[Row]:
        return [
            *await self._count_connections(server, tiny),
            *await latency(self._following, server.url(), 1000, tiny),
            *await self._append(server, tiny),
            *await self._page(server, tiny),
        ]

    async def _count_connections(self, server: Any, tiny: bool) -> list[Row]:
        found = []
        for subject, count in {_SOME: 10 if tiny else 100, _CROWD: 20 if tiny else 1000}.items():
            async with follower(server.url(), count) as ask:
                await ask(0, 0.1 if tiny else 0.5)
                found.append(row(self._connections, subject, "connections", [self.clients(server)]))
        return found

    async def _append(self, server: Any, tiny: bool) -> list[Row]:
        sessions, lines, rounds = (4, texts(3), 1) if tiny else (100, texts(11), 5)
        fresh = (f"session-{n}" for n in itertools.count())
        async with statebus(server.url()) as ours, self.peer(server.address()) as theirs:

            async def sample(log: Any) -> float:
                return await append_rate(log, list(itertools.islice(fresh, sessions)), lines)

            subjects = {US: partial(sample, ours), self.peer_name: partial(sample, theirs)}
            return rows(self._appends, "appends/s", await interleave(subjects, rounds))

    async def _page(self, server: Any, tiny: bool) -> list[Row]:
        async def sample(bus: StateBus, where: dict[str, str] | None) -> float:
            expect("sessions on a page", len(await bus.sessions(_PAGE, where=where)), _PAGE)
            return await async_micros(lambda _: bus.sessions(_PAGE, where=where), range(10)) / 1e3

        found = []
        async with StateBus(server.url()) as few, StateBus(server.url()) as many:
            await populate(few, 250 if tiny else 1000)
            await populate(many, 300 if tiny else 100_000)
            for page, where in _PAGES.items():
                subjects = {_FEW: partial(sample, few, where), _MANY: partial(sample, many, where)}
                samples = await interleave(subjects, 1 if tiny else 15)
                found += rows(f"{self.title}, {page}", "ms", samples)
        return found


async def populate(bus: StateBus, count: int) -> None:
    numbers = iter(range(count))

    async def create() -> None:
        for n in numbers:
            await bus.session(f"session-{n}").set_metadata(user=f"user-{n % 5}")

    await asyncio.gather(*(create() for _ in range(250)))
