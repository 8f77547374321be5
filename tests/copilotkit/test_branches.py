"""Edit and regenerate, which a page does by shortening its history."""

import pytest

from statebus import Message, Plugin, guard
from tests.copilotkit.support import said

pytestmark = pytest.mark.anyio

WHOLE = ["One", "re: One", "Two", "re: Two"]
CUTS = {
    "regenerate": lambda old: old[:3],
    "edit": lambda old: [*old[:2], old[2] | {"content": "New"}],
    "edit with a new id": lambda old: [*old[:2], {"id": "n", "role": "user", "content": "New"}],
    "regenerate the first": lambda old: old[:1],
    "edit the first": lambda old: [old[0] | {"content": "New"}],
}
each_cut = pytest.mark.parametrize("cut", CUTS)


async def chat(site, **options):
    tab = await site.loaded(**options)
    await tab.do("send", "One")
    return tab, (await tab.do("send", "Two"))["messages"]


@each_cut
async def test_a_cut_is_answered_and_keeps_the_old_branch(site, cut):
    tab, old = await chat(site)
    history = CUTS[cut](old)
    view = await tab.rerun(history)
    words = [message["content"] for message in history]
    assert said(view) == await site.texts() == [*words, f"re: {words[-1]}"]
    assert view["messages"][-1]["id"] not in [message["id"] for message in old]
    await site.session.switch_to(old[-1]["id"])
    assert await site.texts() == WHOLE


@each_cut
async def test_a_stale_tab_cannot_cut_another_tabs_turn(site, cut):
    stale, old = await chat(site)
    await (await site.loaded()).do("send", "Three")
    [error] = (await stale.rerun(CUTS[cut](old)))["errors"]
    assert "409" in error and await site.texts() == [*WHOLE, "Three", "re: Three"]


async def test_a_stale_tabs_message_goes_after_the_turns_that_it_missed(site):
    stale, _ = await chat(site)
    await (await site.loaded()).do("send", "Three")
    assert said(await stale.do("send", "Four")) == [
        *WHOLE,
        "Three",
        "re: Three",
        "Four",
        "re: Four",
    ]


async def test_a_cut_takes_the_right_to_branch(open_site):
    site = await open_site(lambda request, id, action: action != "branch")
    tab, old = await chat(site)
    assert "403" in (await tab.rerun(old[:3]))["errors"][0] and await site.texts() == WHOLE


class Redactor(Plugin):
    @guard
    def scrub(self, session_id, message):
        return message.replace(content="[card]") if message.text == "4111" else message


@pytest.mark.parametrize("text", ["Hi", "4111"])
async def test_a_send_that_is_tried_again_is_neither_an_edit_nor_a_regeneration(open_site, text):
    site = await open_site(plugins=[Redactor()])
    tab, old = await chat(site)
    history = [*old, {"id": "n", "role": "user", "content": text}]
    assert (await tab.rerun(history))["messages"] == (await tab.rerun(history))["messages"]


async def test_a_shortened_history_on_ag_ui_only_loads(open_site):
    site = await open_site(client_variables=True)
    tab, old = await chat(site, plain=True)
    assert (await tab.rerun(old[:3]))["messages"] == old


@pytest.mark.parametrize("mode", ["inbox"])
@pytest.mark.parametrize("plain", [False, True], ids=["copilotkit", "ag-ui"])
async def test_a_switch_of_branches_reaches_a_tab_that_is_waiting(open_site, plain):
    site = await open_site(works=False)
    async with site.session.turn() as turn:
        await turn.add_message(question := Message.user("One"))
        await turn.add_message(first := Message.assistant("First"))
        await turn.rewind(question.id)
        await turn.add_message(Message.assistant("Second"))
        tab = await site.tab(plain=plain)
        await tab.until(lambda view: said(view) == ["One", "Second"])
        await turn.switch_to(first.id)
    assert said(await tab.done()) == ["One", "First"]


@pytest.mark.parametrize("mode", ["inbox"])
async def test_a_late_result_ahead_of_a_queued_message_is_no_regeneration(site):
    tools = {"paint": {"result": "late", "followUp": False}}
    late, first = await site.loaded(tools=tools), await site.loaded(plain=True, tools=tools)
    [call] = (await first.do("send", "use paint"))["messages"][-1]["toolCalls"]
    assert said(await late.do("send", "Hi")) == ["use paint", "re: ", "late", "Hi"]
    await site.session.finish_tool(call["id"], "blue")
    await site.session.answered()
    view = await late.do("run")
    assert not view["errors"] and said(view)[2:] == ["blue", "re: blue", "Hi", "re: Hi"]
