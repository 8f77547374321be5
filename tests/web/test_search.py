"""``GET /search``: who may find what."""

import contextlib

import pytest

from statebus import Message, Source, StateBus, TextBlock, ThinkingBlock, ToolUseBlock
from statebus.plugins import Catalog
from statebus.plugins._catalog._feeder import Feeder
from statebus.web import Show

pytestmark = pytest.mark.anyio


@pytest.fixture
async def catalog(tmp_path):
    catalog = Catalog()
    async with StateBus(tmp_path / "app.db", plugins=[catalog]):
        yield catalog


@pytest.fixture
async def finding(catalog, serve):
    """``await finding(**options)`` serves an app, and gives a function that asks it for ids."""

    async def start(*args, **options):
        client = await serve(catalog.bus, *args, catalog=catalog, **options)

        async def find(q=None, **params):
            await catalog.bus.drain()
            answer = await client.get("/search", params=params | ({"q": q} if q else {}))
            return [hit["message_id"] for hit in answer.raise_for_status().json()["hits"]]

        find.client = client
        return find

    return start


@contextlib.asynccontextmanager
async def behind(catalog, monkeypatch):
    """The tables stay as they are."""

    async def ignore(self, events):
        pass

    await catalog.bus.drain()
    with monkeypatch.context() as patch:
        patch.setattr(Feeder, "take", ignore)
        yield


async def test_hits_are_the_newest_first_and_can_be_narrowed(catalog, finding):
    session, find = catalog.bus.session("s"), await finding(show=Show(metadata=["title"]))
    await session.set_metadata(title="Otters", plan="private")
    await session.add_message(asked := Message.user("Where do <b>otters</b> sleep?", id="q"))
    call = ToolUseBlock("look_up", {"animal": "otters"})
    await session.add_message(Message.assistant([call], id="call"))
    await session.add_message(Message.tool_result(call.id, "Otters float.", id="result"))
    assert await find("OTTERS") == ["result", "call", "q"]
    assert await find("otters", limit=1) == await find("otters", role="tool") == ["result"]
    assert await find("otters", tool="look_up") == ["result", "call"]
    assert await find(tool="look_up") == ["call"]
    assert await find('" OR *') == []
    answer = await find.client.get("/search?q=sleep")
    hit = {"session_id": "s", "message_id": "q", "role": "user", "snippet": asked.text}
    hit |= {"at": asked.timestamp.isoformat(), "metadata": {"title": "Otters"}}
    assert answer.json() == {"hits": [hit]}
    assert answer.headers["cache-control"] == "no-store"


async def test_a_bad_request_and_a_missing_catalog_are_explained(catalog, finding, serve):
    client = (await finding()).client
    for query, field in ("", "q"), ("q=a&limit=0", "limit"), ("q=a&role=boss", "role"):
        answer = await client.get(f"/search?{query}")
        assert (answer.status_code, answer.json()["error"].partition(":")[0]) == (400, field)
    answer = await (await serve(catalog.bus)).get("/search?q=a")
    assert answer.status_code == 404 and "catalog=" in answer.json()["error"]


async def test_it_is_authorised_as_a_listing_and_refused_sessions_take_no_room(catalog, finding):
    for name in ["mine-1", "mine-2", "mine-3", *(f"other-{n}" for n in range(30))]:
        await catalog.bus.session(name).add_message(Message.user("otters", id=name))
    asked = []

    def authorize(request, session_id, action):
        asked.append((session_id, action))
        return "guest" not in request.query_params if action == "list" else "mine" in session_id

    find = await finding(authorize)
    assert await find("otters", limit=2) == ["mine-3", "mine-2"]
    assert asked[0] == (None, "list") and len(asked) == len(set(asked))
    assert {action for _, action in asked[1:]} == {"read"}
    assert (await find.client.get("/search?q=otters&guest")).status_code == 403


async def test_list_where_goes_by_the_metadata_of_now(catalog, finding, monkeypatch):
    for name, user in ("kept", 1), ("given away", 1), ("other", 2):
        await catalog.bus.session(name).set_metadata(user=user)
        await catalog.bus.session(name).add_message(Message.user("otters", id=name))
    find = await finding(list_where=lambda request: {"user": 1})
    assert await find("otters") == ["given away", "kept"]
    async with behind(catalog, monkeypatch):
        await catalog.bus.session("given away").set_metadata(user=True)
        assert await find("otters") == ["kept"]


async def test_what_is_hidden_is_not_found_and_takes_no_room(catalog, finding):
    session, call = catalog.bus.session("s"), ToolUseBlock("vault", {"code": "secret"})
    await session.add_message(Message.user("an open secret", id="open"))
    await session.add_message(Message.system("secret", id="system"))
    await session.add_message(Message.user("secret", source=Source("system"), id="injected"))
    await session.add_message(Message.user("secret", source=Source("summary"), id="summary"))
    await session.add_message(Message.assistant([ThinkingBlock("secret"), TextBlock("Hm")]))
    await session.add_message(Message.assistant([call], source=Source("system"), id="call"))
    await session.add_message(Message.tool_result(call.id, "done", id="result"))
    await session.compact(lambda messages: "secret", keep=0)

    find = await finding()
    assert await find("secret") == await find("secret", limit=1) == ["open"]
    assert await find("secret", role="system") == await find(tool="vault") == []
    assert await find("done") == ["result"]
    assert await find("done", tool="vault") == []
    find = await finding(show=Show(system=True))
    assert await find("secret") == ["call", "injected", "system", "open"]
    assert await find("done", tool="vault") == ["result"]


async def test_a_catalog_that_is_behind_gives_nothing_that_has_gone(catalog, finding, monkeypatch):
    session, find = catalog.bus.session("s"), await finding()
    for id in "kept", "erased", "edited", "removed":
        await session.add_message(Message.user("secret", id=id))
    await session.add_message(Message.system("secret", id="reused"))
    await session.add_message(Message.user("secret", id="rewound"))
    await catalog.bus.session("deleted").add_message(Message.user("secret", id="deleted"))
    switching = catalog.bus.session("switching")
    await switching.add_message(Message.user("harmless", id="twin"))
    await switching.add_message(Message.assistant("Yes", id="tip"))
    await switching.rewind("twin", drop=True)
    await switching.add_message(Message.system("secret", id="twin"))
    assert len(await find("secret")) == 6

    async with behind(catalog, monkeypatch):
        await session.erase("erased")
        await session.replace_message("edited", "harmless")
        await session.remove_message("removed")
        await session.rewind("reused", drop=True)
        await session.add_message(Message.user("harmless", id="reused"))
        await catalog.bus.session("deleted").delete()
        await switching.switch_to("tip")
        assert await find("secret") == ["kept"]
        assert await find("harmless") == []
