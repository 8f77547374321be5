"""Editing and regenerating, from a tab that is up to date and from one that is not."""

import pytest

from tests.ai_sdk.support import texts, user

pytestmark = pytest.mark.anyio


async def talked(site, *words):
    tab = await site.tab()
    for text in words:
        await tab.say(text)
    return tab, [message["id"] for message in await tab.messages()]


async def is_refused(site, tab, *action):
    before = await site.stored()
    await tab.do(*action)
    return "has changed" in (await tab.error() or "") and await site.stored() == before


async def test_an_edit_keeps_the_old_branch_for_a_switch(site):
    tab, ids = await talked(site, "One", "Two")
    await tab.say("Uno", messageId=ids[0])
    question, reply = await site.history()
    assert await tab.texts() == texts([question, reply]) == ["Uno", "Re Uno #3"]
    assert (await tab.messages())[1] == reply
    assert question["metadata"]["alternatives"] == [ids[0], question["id"]]
    assert question["metadata"]["alternativeIndex"] == 1
    await site.client.post("/sessions/s/switch", json={"id": ids[0]})
    await tab.do("reload")
    assert await tab.texts() == ["One", "Re One #1", "Two", "Re Two #2"]


async def test_a_tab_goes_on_using_the_id_of_a_message_that_it_edited(site):
    tab, ids = await talked(site, "One")
    await tab.say("Uno", messageId=ids[0])
    await tab.do("regenerate")
    await tab.do("regenerate", {"messageId": ids[0]})
    assert await tab.texts() == await site.stored() == ["Uno", "Re Uno #4"]
    await tab.say("Eins", messageId=ids[0])
    await tab.say("Zwei")
    assert await tab.texts() == await site.stored() == ["Eins", "Re Eins #5", "Zwei", "Re Zwei #6"]
    assert len((await site.history())[0]["metadata"]["alternatives"]) == 3


async def test_a_regenerated_reply_keeps_its_id_and_lists_its_alternatives(site):
    tab, ids = await talked(site, "One", "Two")
    await tab.do("regenerate", {"messageId": ids[1]})
    _, reply = await tab.messages()
    assert reply == (await site.history())[1]
    assert (reply["id"], texts([reply])) == (ids[1], ["Re One #3"])
    old, _ = reply["metadata"]["alternatives"]
    assert reply["metadata"]["alternativeIndex"] == 1
    await site.client.post("/sessions/s/switch", json={"id": old})
    assert texts(await site.history()) == ["One", "Re One #1", "Two", "Re Two #2"]


async def test_a_tab_that_missed_a_turn_can_send_but_cannot_cut_it_unawares(site):
    tab, ids = await talked(site, "One")
    stale = [await site.tab() for _ in range(4)]
    await tab.say("Two")
    strict = {"body": {"seen": ids}}
    edit = {"text": "Uno", "messageId": ids[0]}
    assert await is_refused(site, stale[0], "regenerate")
    assert await is_refused(site, stale[1], "regenerate", {"messageId": ids[1], **strict})
    assert await is_refused(site, stale[2], "sendMessage", edit, strict)
    await stale[3].do("sendMessage", {"text": "Three"}, strict)
    assert (await site.stored())[::2] == ["One", "Two", "Three"]


async def test_a_tab_that_shows_another_branch_cannot_cut_this_one(site):
    tab, ids = await talked(site, "One", "Two")
    stale = [await site.tab() for _ in range(4)]
    await tab.say("Dos", messageId=ids[2])
    assert await is_refused(site, stale[0], "regenerate")
    assert await is_refused(site, stale[1], "regenerate", {"messageId": ids[3]})
    edit = {"text": "Zwei", "messageId": ids[2]}
    assert await is_refused(site, stale[2], "sendMessage", edit)
    await tab.say("Uno", messageId=ids[0])
    assert await is_refused(site, stale[3], "sendMessage", edit)


async def test_regenerate_sends_a_message_that_never_arrived(serve):
    refused = {"send"}
    site = await serve(authorize=lambda request, id, action: action not in refused)
    tab = await site.tab()
    await tab.say("Hi")
    assert "not allowed" in await tab.error()
    refused.clear()
    await tab.do("regenerate")
    assert await tab.texts() == await site.stored() == ["Hi", "Re Hi #1"]


@pytest.mark.parametrize("kind", ["plain", "docs"])
async def test_a_tab_whose_reply_another_tab_cuts_off_is_told(site, kind):
    tab = await site.tab(kind)
    await tab.start("sendMessage", {"text": "hold on"})
    await tab.shows("Half")
    other = await site.tab()
    await other.say("Instead", messageId=(await other.messages())[0]["id"])
    await tab.finish()
    if kind == "plain":
        assert "has changed" in await tab.error()
        assert await tab.run("tab.data") == ["data-reload"]
    else:
        await tab.settles("Re Instead")
        assert await tab.texts() == await site.stored()


async def test_a_tab_that_sent_after_a_turn_that_it_missed_cannot_cut_that_turn(site):
    tab, ids = await talked(site, "One")
    editing, regenerating = await site.tab(), await site.tab()
    await tab.say("Missed")
    await editing.say("Two")
    assert await is_refused(site, editing, "sendMessage", {"text": "Uno", "messageId": ids[0]})
    await regenerating.say("Three")
    await regenerating.do("regenerate")
    assert await regenerating.error() is None
    assert await is_refused(site, regenerating, "regenerate", {"messageId": ids[1]})
    await editing.do("reload")
    await editing.say("Uno", messageId=ids[0])
    assert (await site.stored())[::2] == ["Uno"]


async def test_an_edit_that_failed_can_be_sent_again(serve, mode):
    refused = {"branch"}
    site = await serve(mode, authorize=lambda request, id, action: action not in refused)
    tab, ids = await talked(site, "One", "Two")
    await tab.say("Uno", messageId=ids[0])
    assert "not allowed" in await tab.error()
    refused.clear()
    await tab.say("Uno", messageId=ids[0])
    assert await tab.texts() == await site.stored() == ["Uno", "Re Uno #3"]


@pytest.mark.parametrize("seen", ["q", [7], [["q"]]])
async def test_seen_must_be_a_list_of_ids(serve, seen):
    response = await (await serve()).post(user("q", "Hi"), seen=seen)
    assert (response.status_code, "seen" in response.text) == (400, True)
