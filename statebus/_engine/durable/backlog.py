"""Going through all that a subscriber has yet to hear, a page at a time."""

from collections.abc import Awaitable, Callable

from statebus.stores import Progress, Store

_PAGE = 1000
Visit = Callable[[list[Progress]], Awaitable[None]]


def lag_of(row: Progress) -> int:
    """Count the events that are due. A removal is one notice, since its events are gone."""
    return 1 if row.removal else row.head - row.seq


async def visit_removals(store: Store, name: str, visit: Visit) -> None:
    after = 0
    while rows := await store.removals(name, after, _PAGE):
        await visit(rows)
        after = rows[-1].removal


async def visit_backlog(store: Store, name: str, visit: Visit) -> None:
    """Visit the removals, and then each log in which the subscriber is behind."""
    await visit_removals(store, name, visit)
    after = None
    while True:
        rows, after = await store.backlog(name, after, _PAGE)
        await visit(rows)
        if after is None:
            return
