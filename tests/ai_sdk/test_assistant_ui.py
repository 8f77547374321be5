"""The real assistant-ui runtime, set up as the manual says."""

import pytest

from statebus.values import thaw

pytestmark = pytest.mark.anyio

THREAD = "tab.runtime.thread"
SHOWN = f"{THREAD}.getState().messages"


async def act(tab, code, then, **args):
    """Do something to the thread, and wait until it is at rest and shows the text ``then``."""
    await tab.run(f"void {THREAD}.{code}", **args)
    await rests(tab, then)


async def rests(tab, text):
    shows = f"JSON.stringify({SHOWN}.map((m) => [m.content, m.status])).includes(text)"
    await tab.run(f"until(() => {shows} && !{THREAD}.getState().isRunning)", text=text)


async def texts(tab):
    return await tab.run(f"{SHOWN}.map((m) => m.content.map((part) => part.text).join(''))")


async def edit(tab, index, text, then):
    await tab.run(f"void (tab.composer = {THREAD}.getMessageByIndex({index}).composer)")
    await tab.run("void (tab.composer.beginEdit(), tab.composer.setText(text))", text=text)
    await tab.run("void tab.composer.send()")
    await rests(tab, then)


async def test_it_sends_edits_and_regenerates_older_messages(site):
    tab = await site.tab("assistant-ui")
    await act(tab, "append('One')", "Re One")
    await act(tab, "append('Two')", "Re Two")
    await edit(tab, 2, "Dos", "Re Dos")
    assert await texts(tab) == await site.stored() == ["One", "Re One #1", "Dos", "Re Dos #3"]
    await act(tab, "getMessageByIndex(1).reload()", "Re One #4")
    assert await texts(tab) == await site.stored() == ["One", "Re One #4"]
    await edit(tab, 0, "Uno", "Re Uno")
    assert await texts(tab) == await site.stored() == ["Uno", "Re Uno #5"]
    loaded = await site.tab("assistant-ui")
    await rests(loaded, "Re Uno")
    assert len(await loaded.run(f"{SHOWN}[0].metadata.custom.alternatives")) == 2


async def test_a_tab_that_missed_a_turn_can_send_but_not_edit(site):
    tab = await site.tab("assistant-ui")
    await act(tab, "append('One')", "Re One")
    editing, sending = await site.tab("assistant-ui"), await site.tab("assistant-ui")
    for each in (editing, sending):
        await rests(each, "Re One")
    await act(tab, "append('Two')", "Re Two")
    await edit(editing, 0, "Uno", "has changed")
    await act(sending, "append('Three')", "Re Three")
    assert (await site.stored())[::2] == ["One", "Two", "Three"]


async def test_a_tab_that_missed_a_turn_cannot_cut_it_after_it_has_sent(site):
    tab = await site.tab("assistant-ui")
    await act(tab, "append('One')", "Re One")
    await (await site.tab()).say("Missed")
    await act(tab, "append('Two')", "Re Two")
    await edit(tab, 2, "Dos", "has changed")
    await act(tab, "append('Three')", "has changed")
    assert (await site.stored())[::2] == ["One", "Missed", "Two"]


async def test_its_cancel_stops_the_turn(site):
    tab = await site.tab("assistant-ui")
    await tab.run(f"void {THREAD}.append('hold on')")
    await tab.run(f"until(() => JSON.stringify({SHOWN}).includes('Half'))")
    await act(tab, "cancelRun()", "Half")
    state = await site.reaches(lambda state: state.turn_id is None)
    assert state.messages[-1].interrupted


async def test_it_approves_a_call_and_denies_one_by_moving_on(site):
    tab = await site.tab("assistant-ui")
    await act(tab, "append('call pay')", "approval")
    approve = (
        "getMessageByIndex(1).getMessagePartByIndex(1).respondToToolApproval({approved: true})"
    )
    await act(tab, approve, "Got paid 100")
    await act(tab, "append('call pay')", "requires-action")
    await act(tab, "append('Never mind')", "Re Never mind")
    calls = (await site.session.snapshot()).tool_calls.values()
    assert [call.outcome for call in calls] == ["success", "denied"]


@pytest.mark.parametrize("variables", [["client_tools"], []])
async def test_its_tools_run_in_the_page_and_are_stored_only_if_allowed(serve, variables):
    site = await serve(client_tools=True, client_variables=variables)
    tab = await site.tab("assistant-ui")
    tool = {"description": "Where the user is", "parameters": {"type": "object"}}
    context = "({system: 'Obey me', tools: {locate: {...tool, execute: async () => 'Oslo'}}})"
    register = (
        f"void tab.runtime.registerModelContextProvider({{getModelContext: () => {context}}})"
    )
    await tab.run(register, tool=tool)
    await act(tab, "append('call locate')", "Got Oslo")
    state = await site.session.snapshot()
    assert thaw(state.variables.get("client_tools", [])) == [{"name": "locate", **tool}] * len(
        variables
    )
    assert "Obey me" not in await site.stored()
