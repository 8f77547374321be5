"""State that a page sets."""

import pytest

from statebus.web import Show
from tests.copilotkit.support import said

pytestmark = pytest.mark.anyio

either_client = pytest.mark.parametrize("plain", [False, True], ids=["copilotkit", "ag-ui"])
OPTIONS = {"client_variables": ["plan"], "show": Show(variables=["plan", "role"])}


async def variables(site):
    return dict((await site.session.answered()).variables)


@either_client
async def test_a_page_sets_only_the_variables_that_it_may(open_site, plain):
    site = await open_site(**OPTIONS)
    await site.session.set_variable("role", "guest")
    tab = await site.loaded(plain=plain)
    for plan in ("a", "b", "a"):
        await tab.start("setState", {"plan": plan, "role": "admin", "other": 1})
        view = await tab.do("send", "Hi")
        assert view["state"] == await variables(site) == {"plan": plan, "role": "guest"}


async def test_a_page_may_take_back_what_it_saw_the_agent_set(open_site):
    site = await open_site(**OPTIONS)
    tab = await site.loaded()
    await tab.start("setState", {"plan": "mine"})
    assert (await tab.do("send", "set"))["state"] == {"plan": "the agent's"}
    await tab.start("setState", {"plan": "mine"})
    assert said(await tab.do("run")) == ["set", "re: set"]
    assert await variables(site) == {"plan": "mine"}


@either_client
@pytest.mark.parametrize("has_messages", [False, True])
async def test_a_stale_copy_does_not_undo_what_the_agent_set(open_site, plain, has_messages):
    site = await open_site(**OPTIONS)
    await site.session.set_variable("plan", {"z": 1.0, "2": 2**60 + 1, "1": -0.0})
    stale = await site.loaded(plain=plain)
    if has_messages:
        await stale.do("send", "Hi")
    await (await site.loaded()).do("send", "set")
    view = await stale.do("send", "Hi")
    assert view["state"] == await variables(site) == {"plan": "the agent's"}


async def test_a_change_to_a_stale_copy_is_refused(open_site):
    site = await open_site(**OPTIONS)
    stale = await site.loaded()
    await stale.do("send", "Hi")
    await (await site.loaded()).do("send", "set")
    await stale.start("setState", {"plan": "mine"})
    [error] = (await stale.do("send", "Lost?"))["errors"]
    assert "409" in error and "'plan' has changed" in error
    assert await variables(site) == {"plan": "the agent's"} and "Lost?" not in await site.texts()
    await stale.do("connect")
    await stale.start("setState", {"plan": "mine"})
    assert (await stale.do("send", "Again"))["state"] == {"plan": "mine"}


async def test_to_set_a_variable_takes_that_right_and_to_post_it_back_does_not(open_site):
    site = await open_site(lambda request, id, action: action != "set_variable", **OPTIONS)
    tab = await site.loaded()
    await tab.do("send", "set")
    assert not (await tab.do("send", "Hi"))["errors"]
    await tab.start("setState", {"plan": "mine"})
    assert "403" in (await tab.do("send", "Hi"))["errors"][0]
    assert await variables(site) == {"plan": "the agent's"}


async def test_the_pages_tools_and_context_are_stored_for_the_agent(open_site):
    site = await open_site(client_variables=["client_tools", "client_context"])
    context = [{"description": "The page", "value": "Cart"}]
    await (await site.loaded(tools={"paint": {}}, context=context)).do("send", "Hi")
    await site.loaded(plain=True)  # A run that only loads offers no tools, and takes none away.
    stored = await variables(site)
    [tool] = stored["client_tools"]
    assert (tool["name"], tool["description"]) == ("paint", "Does paint")
    assert tool["parameters"]["properties"] == {"n": {"type": "number"}}
    assert list(stored["client_context"]) == context
