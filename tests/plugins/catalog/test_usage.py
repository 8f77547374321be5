from datetime import UTC, date, datetime
from decimal import Decimal

import genai_prices
import pytest

from statebus import Message, StateBus, Usage
from statebus.plugins import Catalog
from statebus.plugins._catalog import _prices
from tests.plugins.catalog.support import answer, everything, found, rows, spent
from tests.plugins.support import running

pytestmark = pytest.mark.anyio
FIRST, SECOND = datetime(2025, 3, 31, 23, 59, tzinfo=UTC), datetime(2025, 4, 1, tzinfo=UTC)


def price(model, at, **counts):
    usage = genai_prices.Usage(**counts)
    return genai_prices.calc_price(usage, model, genai_request_timestamp=at).total_price


async def test_usage_is_grouped_and_narrowed(catalog):
    a, b = catalog.bus.session("a"), catalog.bus.session("b")
    await a.add_message(answer("1", (1, 0), timestamp=FIRST))
    await a.add_message(answer("2", (20, 0), model="o3", timestamp=SECOND))
    await b.add_message(answer("3", (300, 0), timestamp=SECOND))
    await a.set_metadata({"user": "u1", "it's ? %s": 7, "model": "mine"})

    assert await spent(catalog) == {(): 321}
    assert list((await spent(catalog, "user", "day", "model")).items()) == [
        (("u1", "2025-03-31", "gpt-4o"), 1),
        (("u1", "2025-04-01", "o3"), 20),
        ((None, "2025-04-01", "gpt-4o"), 300),
    ]
    assert await spent(catalog, "it's ? %s", "metadata.model") == {
        (7, "mine"): 21,
        (None, None): 300,
    }
    assert await spent(catalog, "month", where={"user": "u1"}) == {
        ("2025-03",): 1,
        ("2025-04",): 20,
    }
    assert await spent(catalog, "session", since=date(2025, 4, 1)) == {("a",): 20, ("b",): 300}
    assert await spent(catalog, "provider", until=SECOND) == {("openai",): 1}
    assert await spent(catalog, until=FIRST) == {(): 0}


async def test_dollars_are_by_the_call_and_unknown_if_any_call_has_no_price(catalog):
    session = catalog.bus.session("a")
    cached = Usage(1000, 100, cache_read_tokens=600, cache_write_tokens=100)
    for model, provider, tokens in [
        ("claude-3-5-haiku-latest", "anthropic", cached),
        ("gemini-2.5-pro", "google", (150_000, 0)),  # Together they would be in a dearer tier.
        ("gemini-2.5-pro", "openai", (150_000, 0)),
        ("home-made", "openai", (5, 5)),
        ("gpt-4o", "my-own-server", (5, 5)),
    ]:
        await session.add_message(answer("x", tokens, model, provider, timestamp=FIRST))
    await catalog.bus.drain()

    counts = {"cache_read_tokens": 600, "cache_write_tokens": 100, "output_tokens": 100}
    haiku = price("claude-3-5-haiku-latest", FIRST, input_tokens=1000, **counts)
    gemini = 2 * price("gemini-2.5-pro", FIRST, input_tokens=150_000)
    assert 0 < gemini < price("gemini-2.5-pro", FIRST, input_tokens=300_000)
    by_model = await catalog.usage(["model"])
    assert [total.dollars for total in by_model] == [haiku, gemini, None, None]
    assert by_model[0].usage == cached
    (total,) = await catalog.usage()
    assert (total.calls, total.unpriced_calls, total.dollars) == (5, 2, None)
    assert total.priced_dollars == haiku + gemini


async def test_absurd_counts_spoil_no_total(catalog):
    for _ in range(3):
        await catalog.bus.session("a").add_message(answer("x", (2**62 - 1, 2**40)))
    odd = Usage(1, 1, cache_read_tokens=50)
    await catalog.bus.session("b").add_message(answer("x", odd))
    await catalog.bus.drain()
    a, b = await catalog.usage(["session"])
    assert (a.usage, b.usage, b.dollars) == (Usage(2**62 - 1, 3 * 2**40), odd, None)


async def test_what_was_spent_stays_spent_and_is_counted_once(catalog):
    session = catalog.bus.session("a")
    await session.add_message(answer("first", (1, 0), id="first"))
    await session.replace_message(answer("edited", (999, 0), id="first"))
    await session.add_message(answer("second", (20, 0)))
    await session.add_message(Message.user("more"))
    await session.compact(lambda _: answer("summary", (300, 0), model="o3"), keep=1)
    await session.record_usage(Usage(4000, 0))
    async with session.turn() as turn:
        async with turn.reply(provider="openai", model="gpt-5") as reply:
            await reply.usage(Usage(50_000, 0))
            await catalog.bus.drain()
        async with turn.reply(provider="openai", model="gpt-5"):
            pass
        await turn.record_usage(Usage(600_000, 0))
    assert await spent(catalog) == {(): (await session.snapshot()).usage.input_tokens}

    for event in await session.history():  # Also in the middle of a reply.
        fork = await session.fork(f"fork-{event.seq}", event.seq)
    await fork.add_message(answer("its own", (7_000_000, 0)))
    await session.rewind("first", drop=True)
    await session.reset()
    wanted = {
        ("a", "gpt-4o"): 21,
        ("a", "o3"): 300,
        ("a", "gpt-5"): 50_000,
        ("a", None): 604_000,
        (fork.id, "gpt-4o"): 7_000_000,
    }
    assert await spent(catalog, "session", "model") == wanted
    await catalog.rebuild()
    assert await spent(catalog, "session", "model") == wanted


async def test_deletion_keeps_the_totals_and_only_the_chosen_metadata(durable, place):
    catalog = Catalog(place, keep_metadata=["user", "plan"])
    async with running(durable, catalog) as bus:
        session = bus.session("a")
        await session.set_metadata(user="u1", plan="pro", title="Secret plans", team="secret")
        await session.add_message(answer("a secret", (10, 0)))
        await session.delete()
        await session.set_metadata(user="u2")
        await session.add_message(answer("anew", (200, 0)))

        wanted = {("u1", "pro", None): 10, ("u2", None, None): 200}
        assert await spent(catalog, "user", "plan", "team") == wanted
        assert "secret" not in (await everything(place or durable)).lower()
        await catalog.rebuild()
        assert await spent(catalog, "user", "plan", "team") == wanted
        assert await spent(catalog, where={"plan": "pro"}) == {(): 10}
    query = "SELECT removed, missed FROM {t}sessions ORDER BY created_at"
    assert await rows(place or durable, query) == [("deleted", 0), (None, 0)]


async def test_events_that_were_deleted_unheard_are_counted_as_missed(durable, place):
    async with running(durable, Catalog(place)) as bus:
        await bus.session("a").add_message(answer("heard", (10, 0)))
    async with StateBus(durable, catch_up_timeout=0.01) as bus:
        await bus.session("a").add_message(answer("unheard", (200, 0)))
        await bus.session("a").delete()
    async with running(durable, catalog := Catalog(place)):
        assert await spent(catalog) == {(): 10}
        assert await found(catalog, "heard") == []
    assert await rows(place or durable, "SELECT missed FROM {t}sessions") == [(1,)]


async def test_a_restored_session_is_found_again_and_not_billed_again(catalog):
    session = catalog.bus.session("a")
    await session.set_metadata(title="Back")
    await session.add_message(answer("hello", (10, 0), id="m"))
    log = await session.history()
    await session.delete()
    assert await found(catalog, "hello") == []

    await session.restore(log)
    await catalog.bus.session("copy").restore(log)
    assert await found(catalog, "hello", where={"title": "Back"}) == ["m", "m"]
    assert await spent(catalog) == {(): 10}


@pytest.mark.embedded
async def test_without_the_extra_dollars_are_unknown_until_a_rebuild_has_it(catalog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_prices, "library", lambda: None)
        await catalog.bus.session("a").add_message(answer("x", timestamp=FIRST))
        await catalog.bus.drain()
    (total,) = await catalog.usage()
    assert (total.dollars, total.priced_dollars, total.unpriced_calls) == (None, Decimal(0), 1)
    await catalog.rebuild()
    (total,) = await catalog.usage()
    assert total.dollars == price("gpt-4o", FIRST, input_tokens=1000, output_tokens=100)


def test_every_model_costs_what_the_library_says():
    compared = 0
    for provider in genai_prices.data_snapshot.get_snapshot().providers:
        for model in provider.models:
            for size, at in (3000, FIRST), (200_000, SECOND), (400_001, datetime.now(UTC)):
                counts = {"input_tokens": size, "output_tokens": 77}
                counts |= {"cache_read_tokens": 500, "cache_write_tokens": 60}
                ours = _prices.dollars(Usage(**counts), provider.id, model.id, at)
                if ours is not None:
                    theirs = genai_prices.calc_price(
                        genai_prices.Usage(**counts),
                        model.id,
                        provider_id=provider.id,
                        genai_request_timestamp=at,
                    )
                    assert ours == pytest.approx(float(theirs.total_price), abs=1e-10), model.id
                    compared += 1
    assert compared > 1000
