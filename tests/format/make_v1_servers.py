"""How v1.postgres.sql.gz and v1.redis.jsonl.gz were made: by running this against release 1.0.

They are frozen, so never run it again. They hold what `make_v1.fill` writes. The Redis dump has one
command a line. The tests load them with `load`.
"""

import asyncio
import gzip
import json
import subprocess
from pathlib import Path

import psycopg
import redis

from statebus import stores
from tests.format.make_v1 import fill
from tests.servers import Postgres, Redis, program
from tests.stores.support import command, place

POSTGRES_DUMP = Path(__file__).with_name("v1.postgres.sql.gz")
REDIS_DUMP = Path(__file__).with_name("v1.redis.jsonl.gz")
#: The schema and the prefix in the dumps.
PLACE = "frozen_v1"


def load(url):
    """Put the frozen store at a test server's URL."""
    address = url.partition("?")[0]
    dump = REDIS_DUMP if url.startswith("redis") else POSTGRES_DUMP
    text = gzip.decompress(dump.read_bytes()).decode().replace(PLACE, place(url))
    if dump is POSTGRES_DUMP:
        with psycopg.connect(address) as db:
            db.execute(text)
        return
    with redis.Redis.from_url(address, protocol=2) as client, client.pipeline() as batch:
        for line in text.splitlines():
            batch.execute_command(*json.loads(line))
        batch.execute()


def redis_commands(url):
    """Yield the commands that would make this Redis store again."""
    with redis.Redis.from_url(url.partition("?")[0], protocol=2, decode_responses=True) as client:
        for key in sorted(client.keys(f"{place(url)}:*")):
            match client.type(key):
                case "string":
                    yield ["SET", key, client.get(key)]
                case "hash":
                    yield ["HSET", key, *flat(sorted(client.hgetall(key).items()))]
                case "zset":
                    for member, score in client.zrange(key, 0, -1, withscores=True):
                        yield ["ZADD", key, int(score), member]
                case "stream":
                    for entry, fields in client.xrange(key):
                        yield ["XADD", key, entry, *flat(fields.items())]
            if (until := command(url, "PEXPIRETIME", key)) > 0:
                yield ["PEXPIREAT", key, until]


def flat(pairs):
    return [item for pair in pairs for item in pair]


def freeze(path, lines):
    path.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode()))


if __name__ == "__main__":
    assert stores.FORMAT_VERSION == 1
    with Postgres() as server:
        asyncio.run(fill(f"{server.address()}?schema={PLACE}"))
        options = ["--no-owner", "--rows-per-insert=500", server.address()]
        dumped = subprocess.check_output([program("pg_dump", "postgresql"), *options], text=True)
        # A line that starts with a backslash is for psql alone.
        freeze(POSTGRES_DUMP, (line for line in dumped.splitlines() if not line.startswith("\\")))
    with Redis() as server:
        asyncio.run(fill(url := f"{server.address()}?prefix={PLACE}"))
        freeze(REDIS_DUMP, map(json.dumps, redis_commands(url)))
