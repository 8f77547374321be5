"""A plugin's connections to a PostgreSQL database."""

from collections.abc import Sequence

from statebus.errors import MisuseError
from statebus.stores._database import Database, Statement
from statebus.stores._pool import Pool
from statebus.stores.postgres._link import PostgresLink, PostgresServer, Row

_CONNECTIONS = 3
# Both settings end with the transaction, as PgBouncer needs. The first frees the locks of a worker
# that has frozen.
_BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = {milliseconds};
SELECT set_config('synchronous_commit', 'on', true)
WHERE current_setting('synchronous_commit') = 'off'
"""


class PostgresDatabase(Database):
    def __init__(self, server: PostgresServer, schema: str) -> None:
        self.schema = schema
        self._server = server
        self._open: Pool[PostgresLink] | None = None

    def __repr__(self) -> str:
        return f"<Database {str(self._server.url)!r}, schema {self.schema!r}>"

    async def open(self) -> None:
        self._open = self._open or Pool(self._server, _CONNECTIONS)

    async def close(self) -> None:
        pool, self._open = self._open, None
        if pool is not None:
            await pool.close()

    async def read(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        return await self._pool().run(lambda link: link.fetch(sql, params or None))

    async def write(self, statements: Sequence[Statement]) -> None:
        milliseconds = int(min(self._server.timeout * 1000 + 1, 2**31 - 1))

        async def transact(link: PostgresLink) -> None:
            # After a failure the pool closes the connection, which rolls the transaction back.
            await link.fetch(_BEGIN.format(milliseconds=milliseconds))
            for sql, params in statements:
                await link.fetch(sql, params or None)
            await link.fetch("COMMIT")

        await self._pool().run(transact, commits=True)

    def _pool(self) -> Pool[PostgresLink]:
        if self._open is None:
            raise MisuseError(f"{self!r} is not open. Open it first.")
        return self._open
