import subprocess
import sys
from pathlib import Path

import pytest

from statebus.errors import SetupError
from statebus.stores import MemoryStore, store_for


@pytest.mark.parametrize("target", [None, ":memory:", "sqlite:///:memory:"])
def test_nothing_means_memory(target):
    assert isinstance(store_for(target), MemoryStore)


def test_a_store_stands_for_itself():
    store = MemoryStore()
    assert store_for(store) is store


@pytest.mark.parametrize(
    ("target", "path"),
    [
        ("chat.db", "chat.db"),
        (Path("a/chat.db"), "a/chat.db"),
        ("redis", "redis"),
        ("sqlite:///a%20b.db", "a b.db"),
        ("SQLITE:////data/chat.db", "/data/chat.db"),
        ("~/chat.db", Path.home() / "chat.db"),
    ],
)
def test_paths_and_sqlite_urls_mean_sqlite(target, path):
    assert repr(store_for(target)) == f"SQLiteStore({str(Path(path).absolute())!r})"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgres://u:hush@db/app", "PostgresStore('postgres://db/app', schema='statebus')"),
        (
            " postgresql://a:1,b:2/app?password=hush&schema=mine&sslmode=require\n",
            "PostgresStore('postgresql://a:1,b:2/app', schema='mine')",
        ),
        ("redis://:hu@s#h%@[::1]:7/2", "RedisStore('redis://[::1]:7/2', prefix='statebus')"),
        ("rediss://hush@cache?prefix={a}", "RedisStore('rediss://cache', prefix='{a}')"),
    ],
)
def test_a_server_store_prints_without_its_password(url, shown):
    assert repr(store_for(url)) == shown


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("mysql://u:hush@db/app", "scheme 'mysql://'"),
        ("postgresql+asyncpg://u:hush@db/app", "No store has"),
        ("", "empty"),
        ("  ", "empty"),
        ("sqlite:///", "empty"),
        ("a\0b", "not a file path"),
        (b"chat.db", "bytes does not name a store"),
        (7, "int does not name a store"),
        ("sqlite://chat.db", "sqlite:///relative.db"),
        (Path("postgresql://u:hush@db/app"), "starts with postgresql://"),
        ("host=db password=hush", "not a URL"),
        ("postgresql://u:hush/x@db/app", "Percent-encode"),
        ("redis://:hush?x@db", "Percent-encode"),
        ("redis://u:hush", "not of the form"),
        ("redis://db/zero", "database number"),
        ("redis://db:99999", "port"),
        ("redis://db?password=a&hush=1", "option"),
        ("postgresql://db?password=a&hush", "option"),
        ("postgresql://db?schema=a;b", "A schema is named"),
        ("redis://db?prefix={}", "A prefix is"),
        ("redis://db?timeout=nan", "timeout must be a number"),
    ],
)
def test_anything_else_is_refused_without_quoting_a_password(target, message):
    with pytest.raises(SetupError, match=message) as caught:
        store_for(target)
    assert "hush" not in str(caught.value)
    assert caught.value.__context__ is None


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_importing_loads_no_driver_and_no_pytest():
    heavy = "{'sqlite3', 'asyncio', 'trio', 'psycopg', 'redis', 'pytest'}"
    done = run(f"import sys, statebus.stores, statebus.testing; print({heavy} & set(sys.modules))")
    assert done.stdout == "set()\n"


@pytest.mark.parametrize(("extra", "module"), [("postgres", "psycopg"), ("redis", "redis")])
def test_a_missing_extra_is_named(extra, module):
    done = run(
        f"import sys; sys.modules[{module!r}] = None\n"
        f"from statebus.stores import store_for; store_for('{extra}://db')"
    )
    last_line = done.stderr.splitlines()[-1]
    assert "SetupError" in last_line
    assert f"'.[{extra}]'" in last_line
