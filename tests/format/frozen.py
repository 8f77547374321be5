"""Saving a store as a file beside this one, and loading such a file into a new store.

A SQLite store is kept as it is, a PostgreSQL store as pg_dump's SQL, and a Redis store as one
command a line, in JSON. Each is compressed with gzip.
"""

import gzip
import json
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import redis

from tests.servers import Postgres, Redis, program
from tests.stores.support import place

HERE = Path(__file__).parent
_ENDINGS = {"sqlite": "db", "postgres": "postgres.sql", "redis": "redis.jsonl"}


def kind_of(target):
    """Return "sqlite", "postgres" or "redis" for a path or a test server's URL."""
    return next((kind for kind in ("postgres", "redis") if str(target).startswith(kind)), "sqlite")


@contextmanager
def new_store(kind, version):
    """Give the path or the URL of an empty store, under the name that frozen stores have."""
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield str(Path(folder, "store.db"))
        return
    with Postgres() if kind == "postgres" else Redis() as server:
        option = "schema" if kind == "postgres" else "prefix"
        yield f"{server.address()}?{option}=frozen_v{version}"


def freeze(target, version, part=""):
    if kind_of(target) == "sqlite":
        data = Path(target).read_bytes()
    else:
        lines = _lines(target, "--no-owner", "--rows-per-insert=500")
        data = "".join(f"{line}\n" for line in lines).encode()
    _file(target, version, part).write_bytes(gzip.compress(data, mtime=0))


def load(target, version=1, part=""):
    """Put a frozen store at a path, or at a test server's URL."""
    data = gzip.decompress(_file(target, version, part).read_bytes())
    if kind_of(target) == "sqlite":
        Path(target).write_bytes(data)
        return
    text = data.decode().replace(f"frozen_v{version}", place(target))
    if kind_of(target) == "postgres":
        with psycopg.connect(target.partition("?")[0]) as db:
            db.execute(text)
        return
    with _client(target) as client, client.pipeline() as batch:
        for line in text.splitlines():
            batch.execute_command(*json.loads(line))
        batch.execute()


def dump(url, *options):
    """Return all that a store on a server holds as lines of text, whatever its schema or prefix."""
    return [line.replace(place(url), "place") for line in _lines(url, *options)]


def _file(target, version, part):
    return HERE / f"v{version}.{part and part + '.'}{_ENDINGS[kind_of(target)]}.gz"


def _lines(url, *options):
    if kind_of(url) == "redis":
        return list(map(json.dumps, _redis_commands(url)))
    words = [program("pg_dump", "postgresql"), "-n", place(url), url.partition("?")[0], *options]
    lines = subprocess.check_output(words, encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("\\")]  # Those are for psql alone.


def _client(url):
    """Connect so that any bytes, such as a pack's, pass as text."""
    options = {"protocol": 2, "decode_responses": True, "encoding_errors": "surrogateescape"}
    return redis.Redis.from_url(url.partition("?")[0], **options)


def _redis_commands(url):
    with _client(url) as client:
        for key in sorted(client.keys(f"{place(url)}:*")):
            match client.type(key):
                case "string":
                    yield ["SET", key, client.get(key)]
                case "hash":
                    yield ["HSET", key, *_flat(sorted(client.hgetall(key).items()))]
                case "set":
                    yield ["SADD", key, *sorted(client.smembers(key))]
                case "zset":
                    for member, score in client.zrange(key, 0, -1, withscores=True):
                        yield ["ZADD", key, repr(score), member]
                case "stream":
                    for entry, fields in client.xrange(key):
                        yield ["XADD", key, entry, *_flat(fields.items())]
            if (until := client.execute_command("PEXPIRETIME", key)) > 0:
                yield ["PEXPIREAT", key, until]


def _flat(pairs):
    return [item for pair in pairs for item in pair]
