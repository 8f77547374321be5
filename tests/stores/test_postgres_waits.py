"""What PostgreSQL may keep a store waiting for: a lock, a standby or a silent host."""

import asyncio
import contextlib
import os
import signal
import socket

import anyio
import psycopg
import pytest

from statebus.errors import CommitUnknownError, SetupError, StoreUnavailableError
from statebus.stores import Rewrite, store_for
from tests.servers import HOST, PgBouncer, Postgres
from tests.stores.support import adding, place, sql, until

pytestmark = pytest.mark.anyio

LOCK_ROW = "SELECT FROM {s}.statebus_sessions WHERE id = 'held' FOR UPDATE"
LOCK_TABLE = "LOCK {s}.statebus_sessions"
WAITERS = "SELECT 1 FROM pg_locks WHERE NOT granted"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def url(postgres_server):
    return postgres_server.url()


@contextlib.contextmanager
def uncommitted(url, statement):
    """Run a statement in a transaction that is rolled back when the block ends."""
    with contextlib.closing(psycopg.connect(url.partition("?")[0])) as other:
        other.execute(statement.replace("{s}", place(url)))
        yield other
        other.rollback()


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (LOCK_ROW, 1),
        ("DELETE FROM {s}.statebus_sessions WHERE id = 'held'", 1),
        ("UPDATE {s}.statebus_sessions SET seq = 2 WHERE id = 'held'", 1),
        ("SELECT FROM {s}.statebus_labels FOR UPDATE", 1),
        ("INSERT INTO {s}.statebus_sessions VALUES (DEFAULT, 'held', 'log', 1, 0, 0, 0)", 0),
    ],
)
async def test_a_locked_session_is_busy_and_the_others_are_stored(url, statement, expected):
    async with store_for(url) as store:
        await store.append([adding("held", labels="a")] * expected + [adding("taken")])
        held = adding("held", expected)
        with uncommitted(url, statement):
            for seq in range(3):
                batch = [adding("z", seq, b"z"), held, adding("taken"), adding("a", seq, b"a")]
                assert await store.append(batch) == [True, None, False, True]
        assert await store.append([held]) == [True]
        assert (await store.read("held", 0, 9)).seq == expected + 1
        assert (await store.read("a", 0, 9)).records == [(1, b"a"), (2, b"a"), (3, b"a")]


async def test_a_session_that_is_being_deleted_is_not_yet_a_conflict(url):
    async with store_for(url) as store:
        await store.append([adding("held")])
        again = adding("held")._replace(log_id="next")
        with uncommitted(url, "SELECT {s}.statebus_delete('held', 'channel')") as deleter:
            assert await store.append([again]) == [None]
            deleter.commit()
        assert await store.append([again]) == [True]


@pytest.mark.parametrize("expected", [0, 1])
async def test_a_repeat_of_a_commit_in_flight_is_never_a_conflict(url, expected):
    pause = """
    CREATE FUNCTION {s}.pause() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_xact_lock_shared(hashtext('{s}')); RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON {s}.statebus_records
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {s}.pause()"""
    async with store_for(url + "&timeout=60") as store:
        await store.append([adding("s")] * expected)
        sql(url, pause)
        append = adding("s", expected)
        with uncommitted(url, "SELECT pg_advisory_xact_lock(hashtext('{s}'))"):
            first = asyncio.create_task(store.append([append]))
            await until(lambda: sql(url, WAITERS))
            assert await store.append([append]) == [None]
        assert await first == await store.append([append]) == [True]
        assert (await store.read("s", 0, 9)).seq == expected + 1


async def test_many_locked_sessions_share_one_wait(url):
    ids = [f"s{n}" for n in range(300)]
    async with store_for(url) as store:
        await store.append([adding(id) for id in ids])
        with uncommitted(url, "SELECT FROM {s}.statebus_sessions FOR UPDATE"):
            batch = [*(adding(id, 1) for id in ids), adding("free")]
            assert await store.append(batch) == [None] * 300 + [True]


@pytest.mark.parametrize("is_new", [False, True])
async def test_a_locked_lease_holds_up_none_that_shared_its_request(url, is_new):
    lock = """INSERT INTO {s}.statebus_leases VALUES ('held', 'other', now())
    ON CONFLICT (id) DO UPDATE SET owner = 'other'"""
    async with store_for(url + "&timeout=60") as store:
        if not is_new:
            await store.lease("held", "old", 0.001)
        await store.lease("released", "old", 60)
        with uncommitted(url, lock):
            waiting = asyncio.create_task(store.lease("held", "new", 60))
            with anyio.fail_after(30):
                others = store.lease("free", "new", 60), store.release("released", "old")
                assert await asyncio.gather(*others) == [True, None]
            assert await store.leased(["free", "released"]) == {"free"}
            assert not waiting.done()
        assert await waiting


async def test_calls_that_meet_a_lock_wait_without_holding_a_connection(url):
    async with store_for(url + "&pool_size=1&timeout=60") as store:
        await store.append([adding("held"), adding("idle")])
        await store.lease("held", "old", 0.001)
        with uncommitted(url, LOCK_ROW + "; SELECT FROM {s}.statebus_leases FOR UPDATE"):
            waiting = asyncio.gather(
                store.write_checkpoint("held", "log", b"data"),
                store.lease("held", "new", 60),
                store.release("held", "old"),
                store.delete("held"),
                store.delete("held"),
            )
            await anyio.sleep(0.01)
            with anyio.fail_after(30):
                assert await store.expire(0, 9) == ["idle"]
                assert await store.append([adding("other")]) == [True]
                assert await store.lease("other", "owner", 60)
                assert (await store.read("held", 0, 9)).seq == 1
            assert not waiting.done()
        _, leased, _, *deleted = await waiting
        assert leased and sorted(deleted) == [False, True]


async def test_a_deletion_that_stays_locked_out_says_so_and_never_happens(url):
    async with store_for(url + "&timeout=1") as store:
        await store.append([adding("held")])
        with uncommitted(url, LOCK_ROW), pytest.raises(StoreUnavailableError, match="locked"):
            await store.delete("held")
        assert await store.append([adding("held", 1)]) == [True]


@pytest.mark.parametrize("pooled", [False, True])
async def test_a_request_that_times_out_leaves_no_backend_waiting(postgres_server, url, pooled):
    with PgBouncer(postgres_server) if pooled else contextlib.nullcontext(postgres_server) as front:
        async with store_for(url):
            pass
        through = url.replace(f":{postgres_server.port}/", f":{front.port}/")
        async with store_for(through + "&timeout=4") as store:  # Half is for the cancellation.
            with uncommitted(url, LOCK_TABLE):
                with pytest.raises(StoreUnavailableError, match="no answer"):
                    await store.describe("s")
                await until(lambda: not sql(url, WAITERS), 20)
            assert await store.describe("s") is None


@pytest.fixture(scope="module")
def own_server():
    with Postgres() as server:
        yield server


async def test_pgbouncer_outlives_a_timeout_while_the_server_is_frozen(own_server):
    with PgBouncer(own_server) as bouncer:
        url = bouncer.url()
        async with store_for(url + "&timeout=1") as store:
            with uncommitted(url.replace(f":{bouncer.port}/", f":{own_server.port}/"), LOCK_TABLE):
                own_server.process.send_signal(signal.SIGSTOP)
                try:
                    with pytest.raises(StoreUnavailableError, match="no answer"):
                        await store.describe("s")
                    await store.close()
                finally:
                    own_server.process.send_signal(signal.SIGCONT)
        async with store_for(url) as store:
            assert await store.append([adding("s")]) == [True]
        assert bouncer.process.poll() is None


@contextlib.asynccontextmanager
async def absent_standby(url):
    def require(names):
        sql(url, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        sql(url, "SELECT pg_reload_conf()")

    # The checkpointer is what makes commits wait, and it rereads its settings before it works.
    require("absent")
    await until(lambda: sql(url, "SHOW synchronous_standby_names") == [("absent",)])
    sql(url, "CHECKPOINT")
    try:
        yield
    finally:
        require("")


@pytest.mark.parametrize("interrupt", ["pg_terminate_backend", "pg_cancel_backend"])
@pytest.mark.parametrize("write", ["append", "rewrite", "delete"])
async def test_a_repeated_commit_waits_for_the_standby(own_server, write, interrupt):
    url, append = own_server.url(), adding("s", 1)
    waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    async with store_for(url + "&timeout=60&options=-cclient_min_messages=error") as store:

        def commit():
            args = {"append": [[append]], "rewrite": [append, Rewrite([(1, b"")])], "delete": ["s"]}
            return asyncio.create_task(getattr(store, write)(*args[write]))

        await store.append([adding("s")])
        async with absent_standby(url):
            first = commit()
            await until(lambda: sql(url, f"SELECT 1 {waiting}"))
            sql(url, f"SELECT {interrupt}(pid) {waiting}")
            with pytest.raises(CommitUnknownError):
                await first
            await until(
                lambda: not sql(url, "SELECT 1 FROM pg_locks WHERE locktype = 'transactionid'")
            )
            repeat = commit()
            await until(lambda: repeat.done() or sql(url, f"SELECT 1 {waiting}"))
            assert not repeat.done()
        assert await repeat == {"append": [True], "rewrite": True, "delete": False}[write]
    assert sql(url, "TABLE {s}.statebus_checkpoints") == []


async def test_a_silent_host_is_passed_over_and_then_tried_last(url):
    with socket.create_server((HOST, 0)) as silent:
        both = url.replace("@", f"@{HOST}:{silent.getsockname()[1]},")
        async with store_for(both + "&timeout=2&connect_timeout=10") as store:
            assert await asyncio.gather(*map(store.describe, "abcd")) == [None] * 4
            assert await store.append([adding("s")]) == [True]
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


async def test_every_host_that_failed_is_named(postgres_server, url):
    with socket.create_server((HOST, 0)) as silent, socket.socket() as closed:
        closed.bind((HOST, 0))
        first, second = silent.getsockname()[1], closed.getsockname()[1]
        neither = url.replace(f":{postgres_server.port}/", f":{first},{HOST}:{second}/")
        with pytest.raises(StoreUnavailableError, match=f"no answer.*{first}.*{second}.*refused"):
            await store_for(neither + "&timeout=1").open()


async def test_a_request_is_ended_where_a_socket_cannot_be_duplicated(url, monkeypatch):
    """As on Windows, here with an old libpq, so the request is cancelled by a statement."""
    monkeypatch.setattr(psycopg.capabilities, "has_cancel_safe", lambda: False)
    async with store_for(url + "&timeout=1&pool_size=1") as store:
        with uncommitted(url, LOCK_TABLE), monkeypatch.context() as windows:
            windows.delattr(os, "dup")
            with pytest.raises(StoreUnavailableError, match="no answer"):
                await store.describe("s")
            await until(lambda: not sql(url, WAITERS), 20)
            assert await store.lease("s", "owner", 60)


async def test_the_default_loop_of_windows_is_refused_with_advice(url, monkeypatch):
    loop = type(asyncio.get_running_loop())
    monkeypatch.setattr(asyncio, "ProactorEventLoop", loop, raising=False)
    with monkeypatch.context() as windows, pytest.raises(SetupError, match="SelectorEventLoop"):
        windows.setattr("sys.platform", "win32")
        await store_for(url).open()
