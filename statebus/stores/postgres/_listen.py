"""Hearing of other workers' commits: by LISTEN where that delivers, else by polling."""

import asyncio
import secrets
import time
from collections.abc import Callable

from statebus.stores._pool import Pool, Server
from statebus.stores.postgres._link import PostgresLink

_PROBE_SECONDS = 2


class Listener:
    """One connection, apart from ``general``'s. It ends with an error if the connection does."""

    def __init__(
        self,
        server: Server[PostgresLink],
        general: Pool[PostgresLink],
        moved: Callable[[str | None], None],
        poll_interval: float,
    ) -> None:
        self._own = Pool(server, 1, reconnect=False)
        self._general = general
        self._moved = moved
        self._poll_interval = poll_interval
        self._patience = server.timeout / 2

    async def run(self, channel: str) -> None:
        try:
            if await self._delivers():
                await self._listen(channel)
        finally:
            await self._own.close(grace=0)
        while True:
            self._moved(None)
            await asyncio.sleep(self._poll_interval)

    async def _delivers(self) -> bool:
        """Send a notification from another connection, and say whether it arrives.

        A transaction pooler accepts LISTEN and leaves it on a connection that others then use, so
        the trial is on a channel that nobody will use again.
        """
        probe = f"statebus_probe_{secrets.token_hex(8)}"
        await self._execute(f"LISTEN {probe}")
        await self._general.run(lambda link: link.fetch(f"NOTIFY {probe}"))
        deadline = time.monotonic() + _PROBE_SECONDS
        while not (heard := await self._notices(self._poll_interval)):
            self._moved(None)
            if time.monotonic() > deadline:
                break
        await self._execute(f"UNLISTEN {probe}")
        return bool(heard)

    async def _listen(self, channel: str) -> None:
        await self._execute(f"LISTEN {channel}")
        self._moved(None)
        while True:
            session_ids = await self._notices(self._patience)
            for session_id in session_ids:
                self._moved(session_id)
            if not session_ids:
                await self._execute("SELECT 1")  # Silence may be a dead connection.

    async def _execute(self, sql: str) -> None:
        await self._own.run(lambda link: link.fetch(sql))

    async def _notices(self, seconds: float) -> list[str]:
        return await self._own.run(lambda link: link.notices(min(seconds, self._patience)))
