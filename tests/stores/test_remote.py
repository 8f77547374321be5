"""What both server stores do when they cannot reach, or lose, their server."""

import asyncio
import gc
import logging
import socket

import anyio
import pytest

from statebus import Message, StateBus
from statebus.errors import (
    CommitUnknownError,
    MisuseError,
    NewerFormatError,
    SetupError,
    StoreError,
    StoreUnavailableError,
)
from statebus.stores import store_for
from tests.servers import HOST, PASSWORD, Proxy
from tests.stores.support import (
    adding,
    all_that_was_said,
    command,
    leftovers,
    place,
    sql,
    until,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgres", "redis"])
def server(request, caplog):
    caplog.set_level(logging.DEBUG)
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


async def refusal(target, kind, message):
    with anyio.fail_after(8), pytest.raises(kind, match=message) as caught:
        async with StateBus(target):
            pass
    assert type(caught.value) is kind
    return caught.value


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trio_is_refused(server):
    await refusal(server.url(), SetupError, "asyncio only")


async def test_a_wrong_password_is_reported_and_never_shown(server, caplog):
    url = server.url().replace(PASSWORD, "mis@taken%")
    error = await refusal(url, StoreError, "Check the user.* the password")
    assert "taken" not in all_that_was_said(error, caplog)


async def test_a_closed_port_is_reported_without_the_password(server, caplog):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        port = closed.getsockname()[1]
        url = server.url().replace(f":{server.port}/", f":{port}/")
        error = await refusal(url, StoreUnavailableError, f"Cannot reach .*{HOST}:{port}")
    assert PASSWORD not in all_that_was_said(error, caplog)


async def test_a_silent_server_times_out_on_opening(server, proxy):
    proxy.black_hole()
    await refusal(proxy.route(server.url()) + "&timeout=0.2", StoreUnavailableError, "no answer")


async def test_create_false_creates_nothing(server):
    url = server.url()
    for _ in range(2):
        await refusal(store_for(url, create=False), StoreError, "no statebus store")


async def test_a_newer_format_is_refused(server):
    url = server.url()
    async with store_for(url):
        if url.startswith("redis"):
            command(url, "SET", f"{place(url)}:format", 3)
        else:
            sql(url, "UPDATE {s}.statebus_meta SET format = 3")
    await refusal(url, NewerFormatError, "format 3")


async def test_workers_that_start_together_share_one_store(server):
    async def work(url, n):
        async with store_for(url) as store:
            assert await store.append([adding(f"s{n}")]) == [True]

    url = server.url()
    await asyncio.gather(*(work(url, n) for n in range(8)))
    async with store_for(url) as store, store_for(server.url()) as neighbour:
        assert len(await store.sessions(50)) == 8
        assert await neighbour.sessions(50) == []


async def test_a_lost_acknowledgement_is_unknown_and_safe_to_repeat(server, proxy, caplog):
    async with store_for(proxy.route(server.url())) as store:
        await store.append([adding("s")])
        batch = [adding("s", 1, b"marked")]
        proxy.lose_reply(b"marked")
        with pytest.raises(CommitUnknownError) as caught:
            await store.append(batch)
        assert (await store.read("s", 0, 5)).seq == 2
        assert await store.append(batch) == [True]
        assert (await store.read("s", 0, 5)).seq == 2
    assert PASSWORD not in all_that_was_said(caught.value, caplog)


async def test_a_read_that_loses_its_connection_is_repeated(server, proxy):
    async with store_for(proxy.route(server.url())) as store:
        await store.append([adding("marked")])
        proxy.lose_reply(b"marked")
        assert (await store.read("marked", 0, 5)).seq == 1
        assert proxy.lost_replies == 1


async def test_connections_that_died_while_idle_cost_no_error(server, proxy):
    async with store_for(proxy.route(server.url())) as store:
        await store.append([adding("s")])
        proxy.cut()
        await until(lambda: not proxy.connections)
        await anyio.wait_all_tasks_blocked()
        assert await store.append([adding("s", 1)]) == [True]


async def test_a_black_hole_times_out_everything_and_the_store_recovers(server, proxy):
    async with store_for(proxy.route(server.url()) + "&timeout=1") as store:
        heard = []
        listener = asyncio.create_task(store.listen(heard.append))
        await store.append([adding("s")])
        await until(lambda: heard)
        proxy.black_hole()
        with anyio.fail_after(20):
            calls = store.append([adding("s", 1)]), store.read("s", 0, 1), listener
            errors = await asyncio.gather(*calls, return_exceptions=True)
        assert list(map(type, errors)) == [CommitUnknownError, *[StoreUnavailableError] * 2]
        proxy.black_hole(False)
        assert await store.append([adding("s", 1)]) == [True]


async def test_cancelling_and_closing_do_not_wait_for_a_silent_server(server, proxy):
    tasks = asyncio.all_tasks()
    with anyio.fail_after(20):
        async with store_for(proxy.route(server.url()) + "&timeout=100") as store:
            proxy.black_hole()
            with anyio.move_on_after(0.05):
                await store.read("s", 0, 1)
            waiting = asyncio.create_task(store.read("s", 0, 1))
            await anyio.sleep(0.05)  # The driver polls, so its task is never blocked for long.
        with pytest.raises(MisuseError, match="closed"):
            await waiting
    assert asyncio.all_tasks() <= tasks
    del waiting
    await anyio.wait_all_tasks_blocked()
    gc.collect()  # Older psycopgs leave a half-made connection to the collector.
    await until(lambda: not proxy.connections)


async def test_shared_requests_work_where_tasks_start_eagerly(server):
    loop = asyncio.get_running_loop()
    loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))  # New in Python 3.12.
    try:
        async with store_for(server.url()) as store, asyncio.timeout(30):
            await store.append([adding("s")])
            assert await store.lease("s", "owner", 60)
            assert (await store.read("s", 0, 9)).seq == (await store.heads(["s"]))["s"].seq == 1
            await store.release("s", "owner")
            assert not await store.leased(["s"])
    finally:
        loop.set_task_factory(None)


async def test_a_release_overtakes_no_cancelled_lease(server):
    async with store_for(server.url()) as store:
        for n in range(30):
            with anyio.move_on_after(0):
                await store.lease(f"s{n}", "first", 60)
            await store.release(f"s{n}", "first")
        assert all([await store.lease(f"s{n}", "second", 60) for n in range(30)])


@pytest.mark.parametrize("neighbour", [("s", "other", 0), ("bad", "other", 1e18)])
async def test_calls_that_are_repeated_alone_keep_their_order(server, neighbour):
    async def beside_the_neighbour(*calls):
        return (await asyncio.gather(store.lease(*neighbour), *calls, return_exceptions=True))[1:]

    async with store_for(server.url()) as store:
        for _ in range(5):
            await beside_the_neighbour(store.lease("s", "a", 60), store.release("s", "a"))
            assert not await store.leased(["s"])
            assert await store.lease("s", "a", 60)
            answers = await beside_the_neighbour(store.release("s", "a"), store.lease("s", "a", 60))
            assert answers == [None, True]
            assert not await store.lease("s", "b", 60)
            await store.release("s", "a")


async def test_a_cancelled_release_is_done_even_if_the_store_then_closes(server):
    url = server.url()
    async with store_for(url) as store:
        await store.lease("s", "owner", 60)
        with anyio.move_on_after(0):
            await store.release("s", "owner")
    async with store_for(url) as store:
        assert not await store.leased(["s"])


async def test_a_release_waits_for_the_shared_request_that_holds_its_lease(server, monkeypatch):
    async with store_for(server.url()) as store:
        fetch, sent, go_on = store._claims._fetch, anyio.Event(), anyio.Event()

        async def slow_at_first(link, claims):
            if not sent.is_set():
                sent.set()
                await go_on.wait()
            return await fetch(link, claims)

        monkeypatch.setattr(store._claims, "_fetch", slow_at_first)
        kept, cancelled = (asyncio.create_task(store.lease(id, "first", 60)) for id in "ab")
        await sent.wait()
        cancelled.cancel()
        release = asyncio.create_task(store.release("b", "first"))
        assert await store.lease("c", "first", 60)
        await asyncio.wait([release], timeout=0.2)
        go_on.set()
        await asyncio.gather(kept, release)
        assert await store.leased(["a", "b", "c"]) == {"a", "c"}


async def test_a_release_waits_until_a_lease_that_timed_out_has_ended(server, monkeypatch):
    async with store_for(server.url() + "&timeout=2") as store:
        fetch, sent, go_on = store._claims._fetch, [], anyio.Event()

        async def slow_to_end(link, claims):
            sent.append(claims)
            await go_on.wait()
            return await fetch(link, claims)

        monkeypatch.setattr(store._claims, "_fetch", slow_to_end)
        with pytest.raises(StoreUnavailableError, match="no answer"):
            await store.lease("s", "owner", 60)
        release = asyncio.create_task(store.release("s", "owner"))
        await asyncio.wait([release], timeout=0.2)
        sent_meanwhile = len(sent)
        go_on.set()
        await release
        assert sent_meanwhile == 1
        assert not await store.leased(["s"])


@pytest.mark.parametrize("removal", ["delete", "expire"])
async def test_removal_leaves_no_row_or_key(server, removal):
    url = server.url()
    async with store_for(url) as store:
        await store.append([adding("s", labels=["a", "b"])])
        await store.append([adding("s", 1, labels=["c"])])
        await store.write_checkpoint("s", "log", b"data")
        await store.lease("s", "owner", 60)
        assert len(leftovers(url)) >= 5
        if removal == "delete":
            await store.delete("s")
        else:
            await store.lease("s", "owner", 0.001)
            await anyio.sleep(0.01)
            await store.expire(0, 5)
    assert leftovers(url) == []


async def test_a_bus_with_a_ttl_removes_idle_sessions(server):
    url = server.url()
    async with StateBus(url, ttl=0.5) as bus:
        await bus.session("s").add_message(Message.user("Hello"))
        await until(lambda: not leftovers(url))
        assert (await bus.session("s").snapshot()).seq == 0


async def test_a_thousand_followers_use_a_fixed_number_of_connections(server, proxy):
    url, ready, heard = server.url(), [], []

    async def follow(session):
        async with session.follow() as feed:
            async for item in feed:
                (heard if item.seq else ready).append(session)
                if item.seq:
                    return

    async with StateBus(proxy.route(url)) as bus, StateBus(url) as other:
        ids = [f"s{n}" for n in range(1000)]
        async with anyio.create_task_group() as tasks:
            for id in ids:
                tasks.start_soon(follow, bus.session(id))
            await until(lambda: len(ready) == 1000)
            await asyncio.gather(*(other.session(id).set_variable("n", 1) for id in ids))
            await until(lambda: len(heard) == 1000)
            assert 1 < proxy.connections <= 7
