"""How v1.postgres.sql.gz and v1.redis.jsonl.gz were made: by running this against release 1.0.

They are frozen, so never run it again. They hold what `make_v1.fill` writes.
"""

import asyncio

from statebus import stores
from tests.format.frozen import freeze, new_store
from tests.format.make_v1 import fill

if __name__ == "__main__":
    assert stores.FORMAT_VERSION == 1
    for kind in ("postgres", "redis"):
        with new_store(kind, 1) as url:
            asyncio.run(fill(url))
            freeze(url, 1)
