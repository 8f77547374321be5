"""Helpers that the store tests share."""

import contextlib
import itertools
import logging
import re
import subprocess
import sys
import traceback

import anyio
import psycopg
import redis

from statebus.stores import Append

_commits = itertools.count(1)


def adding(session_id, expected=0, *records, labels=()):
    metadata = b"{}" if labels else None
    records = records or [b"record"]
    return Append(session_id, "log", expected, records, 1, next(_commits), 1.0, metadata, labels)


async def until(condition, seconds=60):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.01)


@contextlib.contextmanager
def children():
    """Give a function that starts a Python script. All of them end with the block."""
    with contextlib.ExitStack() as stack:

        def start(script, *args):
            child = subprocess.Popen(
                [sys.executable, "-c", script, *map(str, args)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield start


def output(child):
    text, _ = child.communicate(timeout=120)
    assert child.returncode == 0
    return text


def start_together(*waiting):
    """Release children that have each printed a line and are reading one."""
    for child in waiting:
        child.stdout.readline()
    for child in waiting:
        child.stdin.write("\n")
        child.stdin.flush()


def all_that_was_said(error, caplog):
    """Return every log line, and everything in the error's chain, even what it suppresses."""
    said = [logging.Formatter().format(record) for record in caplog.records]
    while error is not None:
        said += [repr(error), *traceback.format_exception(error)]
        error = error.__cause__ or error.__context__
    return "\n".join(said)


def place(url):
    """Return the schema or prefix in a test server's URL."""
    return url.partition("=")[2].partition("&")[0]


def sql(url, statement):
    with psycopg.connect(url.partition("?")[0], autocommit=True) as db:
        cursor = db.execute(statement.replace("{s}", place(url)))
        return cursor.fetchall() if cursor.description else None


def command(url, *words):
    with redis.Redis.from_url(url.partition("?")[0], protocol=2) as client:
        return client.execute_command(*words)


def leftovers(url):
    """Name the keys, or the tables with rows, other than the format version's."""
    if url.startswith("redis"):
        keys = command(url, "KEYS", f"{place(url)}:*")
        return sorted({key.decode().rpartition(":")[2] for key in keys} - {"format"})
    tables = sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = '{s}'")
    return [t for (t,) in tables if t != "statebus_meta" and sql(url, f"TABLE {{s}}.{t}")]


def as_user(url):
    """Return a test server's URL for the user who is named after its schema or prefix."""
    return re.sub(r"//\w*:", f"//{place(url)}:", url, count=1)
