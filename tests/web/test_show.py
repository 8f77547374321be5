import re

import pytest

from statebus import Message
from statebus.errors import InvalidValueError
from statebus.web import Show
from tests.web.story import SECRETS, Noted, tell
from tests.web.support import events

pytestmark = pytest.mark.anyio


async def all_that_is_served(client, session):
    """The story as a live viewer, a late one, a listing, each past state and AG-UI have it."""
    run = {"threadId": "s", "runId": "r", "messages": []}
    async with events(client) as live:
        await tell(session)
        seq = (await session.snapshot()).seq
        frames = await live.through(seq=seq)
    assert [frame["seq"] for frame in frames] == list(range(seq + 1))
    assert [frame["type"] for frame in frames[1:]] == [e.type for e in await session.history()]
    async with events(client, params={"after": 0}) as replayed:
        assert await replayed.through(seq=seq) == frames[1:]
    responses = [await client.get("/sessions"), await client.post("/ag-ui", json=run)]
    responses += [await client.get(f"/sessions/s?seq={n}") for n in range(seq + 1)]
    return str(frames) + "".join(response.text for response in responses)


@pytest.mark.parametrize("part", [None, *SECRETS])
async def test_each_private_part_is_served_only_when_the_app_shows_it(open_bus, serve, part):
    parts = {None: [], "extras": ["extras", "thinking"]}.get(part, [part])
    bus = await open_bus()
    client = await serve(bus, show=Show(**dict.fromkeys(parts, True)))
    expected = {secret for name in parts for secret in SECRETS[name]} - {"file"}
    served = await all_that_is_served(client, bus.session("s"))
    assert set(re.findall(r"SECRET-([a-z-]+)", served)) == expected


async def test_everything_shows_everything(open_bus, serve):
    bus = await open_bus()
    served = await all_that_is_served(await serve(bus, show=Show.everything()), bus.session("s"))
    secrets = {secret for names in SECRETS.values() for secret in names}
    assert set(re.findall(r"SECRET-([a-z-]+)", served)) == secrets


async def test_variables_metadata_and_plugin_events_can_be_shown_by_name(open_bus, serve):
    bus = await open_bus()
    session = bus.session("s")
    show = Show(variables=["city"], metadata=["title"], plugin_events=["other.event"])
    async with events(await serve(bus, show=show)) as stream:
        await session.set_variable("city", "Oslo")
        await session.set_variable("token", "SECRET")
        await session.set_metadata(title="Otters", owner="SECRET")
        await session.add_message(Message.user("Hi", metadata={"ip": "SECRET"}))
        await session.emit(Noted("SECRET"))
        frames = await stream.through(seq=5)
    assert "SECRET" not in str(frames) and "'token'" not in str(frames)
    assert (frames[1]["value"], frames[3]["metadata"]) == ("Oslo", {"title": "Otters"})
    assert frames[2]["hidden"] and frames[5]["hidden"]


@pytest.mark.parametrize(
    "options", [{"variables": "city"}, {"variables": [1]}, {"system": "no"}, {"extras": True}]
)
def test_a_doubtful_choice_is_refused(options):
    with pytest.raises(InvalidValueError, match="Show"):
        Show(**options)
