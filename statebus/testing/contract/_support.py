"""Short ways to build appends and to wait."""

import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import anyio

from statebus.stores import Append, Store

PATIENCE = 30
CREATED_AT = 1_700_000_000.25

ODD_IDS = (
    *("a", "A", "a ", " ", "1", "1.0", "01", "null", "NULL", "é", "e\u0301", "🦦" * 256),
    *("{", "}", "{}", "%7B", "{a}", "a}:log", "a:b", "a,b", "*", "%", "%s", "_", "?", "../a"),
    *("'; --", '"', "\\", "\\u0000", "\r\n", "\t\x01\x7f", "\u2028"),
)

_commit_ids = itertools.count(2**47 - 2**30)


def adding(
    session_id: str,
    expected: int,
    *records: bytes,
    log_id: str = "log1",
    labels: Sequence[str] = (),
) -> Append:
    """Return an append with a new commit id, and with metadata if it has labels."""
    metadata = ",".join(labels).encode() if labels else None
    commit = (2**47 - 1, next(_commit_ids), CREATED_AT)
    return Append(session_id, log_id, expected, records or [b"record"], *commit, metadata, labels)


async def put(store: Store, *appends: Append) -> None:
    assert await store.append(appends) == [True] * len(appends)


async def records(store: Store, session_id: str) -> list[bytes]:
    found: list[tuple[int, bytes]] = []
    while (page := await store.read(session_id, len(found), 10_000)) and page.records:
        found += page.records
    assert page is not None
    assert [seq for seq, _ in found] == list(range(1, page.seq + 1))
    return [record for _, record in found]


async def listed(store: Store, *labels: str) -> list[str]:
    return [one.session_id for one in await store.sessions(10_000, labels=labels)]


async def until(condition: Callable[[], object]) -> None:
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.005)


@asynccontextmanager
async def listening(store: Store) -> AsyncIterator[list[str | None]]:
    """Give the list that a listener's calls go to, once it has begun."""
    heard: list[str | None] = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(store.listen, heard.append)
        await until(lambda: heard)
        assert heard[0] is None
        yield heard
        tasks.cancel_scope.cancel()
