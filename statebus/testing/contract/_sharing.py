"""What two users of the same data see of each other: races, leases and notices."""

import anyio

from statebus.stores import Store
from statebus.testing.contract._support import (
    ODD_IDS,
    PATIENCE,
    adding,
    listed,
    listening,
    put,
    records,
    until,
)


class SharingTests:
    async def test_racing_batches_have_one_winner_a_session(
        self, store: Store, peer: Store
    ) -> None:
        ids = [f"s{n}" for n in range(30)]
        winners: dict[str, list[bytes]] = {id: [] for id in ids}

        async def race(racer: Store, order: list[str], seq: int, name: bytes) -> None:
            results = await racer.append([adding(id, seq, name) for id in order])
            for id, won in zip(order, results, strict=True):
                winners[id] += [name] * bool(won)

        for seq in range(8):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(race, store, ids, seq, b"store")
                tasks.start_soon(race, peer, ids[::-1], seq, b"peer")
        for id in ids:
            assert len(winners[id]) == 8
            assert await records(store, id) == winners[id]

    async def test_a_read_never_sees_half_an_append(self, store: Store, peer: Store) -> None:
        async def write() -> None:
            for seq in range(2, 60, 2):
                await put(peer, adding("s", seq, b"1", b"2"))

        await put(store, adding("s", 0, b"1", b"2"))
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(write)
                while (count := len(await records(store, "s"))) < 60:
                    assert count % 2 == 0

    async def test_a_lease_has_one_owner_until_released(self, store: Store, peer: Store) -> None:
        assert await store.lease("s", "a", 60)
        assert await store.lease("s", "a", 60)
        assert await peer.lease("other", "b", 60)
        await peer.release("s", "b")
        assert not await peer.lease("s", "b", 60)
        await store.release("s", "a")
        await store.release("s", "a")
        assert await peer.lease("s", "b", 60)
        assert await listed(store) == []

    async def test_a_lease_runs_out_unless_renewed(self, store: Store, peer: Store) -> None:
        await store.lease("lapsed", "a", 0.05)
        await store.lease("renewed", "a", 0.05)
        assert await store.lease("renewed", "a", 60)
        await anyio.sleep(0.1)
        assert not await peer.lease("renewed", "b", 60)
        assert await peer.lease("lapsed", "b", 60)
        assert not await store.lease("lapsed", "a", 60)

    async def test_unexpired_leases_can_be_seen(self, store: Store, peer: Store) -> None:
        for id in (*ODD_IDS, "released", "unasked"):
            await store.lease(id, "a", 60)
        await store.lease("lapsed", "a", 0.05)
        await store.release("released", "a")
        await anyio.sleep(0.2)
        assert await peer.leased([*ODD_IDS, "released", "lapsed", "never"]) == set(ODD_IDS)
        assert await peer.leased([]) == set()
        assert await store.lease("never", "a", 60)

    async def test_racing_leases_have_one_winner_a_session(self, store: Store, peer: Store) -> None:
        won: list[int] = []

        async def race(n: int) -> None:
            if await (store, peer)[n % 2].lease(f"s{n // 4}", f"owner{n}", 60):
                won.append(n // 4)

        async with anyio.create_task_group() as tasks:
            for n in range(200):
                tasks.start_soon(race, n)
        assert sorted(won) == list(range(50))

    async def test_a_listener_hears_of_growth_and_removal(self, store: Store, peer: Store) -> None:
        async def hears_of(session_id: str) -> None:
            await until(lambda: session_id in heard or None in heard)
            heard.clear()

        async with listening(store) as heard:
            heard.clear()
            for writer, id in ((peer, "a {🦦},'"), (store, "b")):
                await put(writer, adding(id, 0))
                await hears_of(id)
            await peer.delete("b")
            await hears_of("b")
            await put(peer, adding("c", 0))
            await hears_of("c")
            await peer.expire(0, 10)
            await hears_of("c")

    async def test_listening_can_begin_again(self, store: Store, peer: Store) -> None:
        for seq in range(2):
            async with listening(store) as heard:
                heard.clear()
                await put(peer, adding("s", seq))
                await until(heard.__len__)
                assert set(heard) <= {"s", None}
