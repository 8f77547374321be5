"""Reloads, other tabs and crashes."""

import re

from examples.assistant.scripted import OPENINGS, STORY
from tests.assistant.support import (
    HELD,
    Hold,
    Server,
    ask,
    button,
    chat_id,
    edit,
    expect,
    questions,
    replies,
    row,
    say,
    second_tab,
)

WHOLE = f"{OPENINGS[0]} {STORY}".replace("## ", "").replace("*", "")


def test_a_reload_and_a_tab_on_another_worker_join_a_reply(page, servers, hold):
    say(page, "A story")
    expect(replies(page)).to_contain_text(HELD)
    page.reload()
    tabs = [page, second_tab(page, servers[1])]
    for tab in tabs:
        expect(replies(tab)).to_have_text(re.compile(f"{HELD}$"))
    hold.release()
    for tab in tabs:
        expect(replies(tab)).to_have_text([WHOLE])

    say(tabs[1], "An email")
    button(page, "Approve").click()
    expect(replies(tabs[1]).last).to_contain_text("Done. Sent")
    edit(page, 0, "Something else")
    expect(questions(tabs[1])).to_have_text(["Something else"])


def test_two_windows_on_one_server_leave_a_connection_for_stop(page, servers, hold):
    say(page, "Some research")
    expect(page.get_by_role("region", name="Sub-agent")).to_contain_text("three points.")
    other = second_tab(page, servers[0])
    expect(other.get_by_role("region", name="Sub-agent")).to_contain_text("three points.")
    button(other, "Stop").click()
    expect(button(page, "Regenerate")).to_be_enabled()
    page.close()  # It held the streams, and the other takes them over.
    ask(other, "Still there?")
    say(other, "An email")
    expect(row(other)).to_contain_text("Needs you")


def test_a_reply_goes_on_from_the_same_word_when_its_worker_is_killed(bundle, visit, tmp_path):
    hold = Hold(tmp_path)
    with Server(tmp_path) as doomed:
        page = visit(doomed)
        say(page, "A story")
        assert hold.pid() == doomed.process.pid
        with Server(tmp_path) as heir:
            other = second_tab(page, heir)
            expect(replies(other)).to_contain_text(HELD)
            doomed.kill()
            expect(page.get_by_role("status")).to_have_text("Reconnecting…")
            expect(replies(page)).to_contain_text(HELD)
            hold.release()
            expect(replies(other)).to_have_text([WHOLE])
            with doomed:
                expect(replies(page)).to_have_text([WHOLE])
                expect(page.get_by_role("alert")).to_have_count(0)


def test_a_lost_request_is_reported_and_the_page_catches_up(page, hold):
    ask(page, "One")
    page.route("**/ai-sdk", lambda route: route.abort(), times=1)
    say(page, "A story")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached. Try again.")
    expect(questions(page)).to_have_text(["One"])
    page.keyboard.press("Enter")
    expect(replies(page).last).to_contain_text(HELD)

    for lost in ("**/messages", "**/stream"):
        page.route(lost, lambda route: route.abort(), times=1)
    with page.expect_response("**/stream"):
        page.reload()
    expect(replies(page).last).to_contain_text(HELD)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_leaving_a_chat_keeps_its_message_and_frees_its_connection(page, hold):
    posts = []
    page.route("**/ai-sdk", lambda route: posts.append(route))
    id = chat_id(page)
    with page.expect_request("**/ai-sdk"):
        say(page, "A story")
    button(page, "New chat").click()
    expect(page.get_by_text("Hello, alice.")).to_be_visible()
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/ai-sdk")):
        posts[0].continue_()
    row(page, id).click()
    expect(replies(page)).to_contain_text(HELD)


def test_a_stale_tab_cannot_drop_another_tabs_turns(page, visit, servers):
    ask(page, "One")
    button(page, "Regenerate").click()
    expect(page.get_by_role("group", name="Versions")).to_have_text("2 / 2")
    expect(button(page, "Regenerate")).to_be_enabled()
    stale = visit(servers[1])
    stale.goto(f"{servers[1].url}/#{chat_id(page)}")
    url = f"{servers[1].url}/chat/ai-sdk/{chat_id(page)}/messages"
    seen = stale.request.get(url).json()
    expect(replies(stale)).to_have_count(1)
    stale.route(url, lambda route: route.fulfill(json=seen))  # It hears of nothing newer.
    ask(page, "Two")
    before = page.request.get(url).json()

    for attempt in (
        lambda: button(stale, "Regenerate").click(),
        lambda: button(stale, "Previous version").click(),
        lambda: edit(stale, 0, "Uno"),
    ):
        attempt()
        expect(stale.get_by_role("alert")).to_contain_text("has changed since this page saw it")
        button(stale, "Dismiss").click()
    assert page.request.get(url).json() == before
    expect(stale.get_by_label("Edited message")).to_have_value("Uno")
    button(stale, "Cancel").click()
    say(stale, "Three")
    expect(questions(page)).to_have_text(["One", "Two", "Three"])


def test_a_sub_agent_that_is_killed_still_gives_its_whole_answer(bundle, visit, tmp_path):
    hold = Hold(tmp_path)
    with Server(tmp_path) as server:
        page = visit(server)
        say(page, "Some research")
        child = page.get_by_role("region", name="Sub-agent")
        expect(child).to_contain_text("three points.")
        server.kill()
        hold.release()
        with server:
            expect(replies(page)).to_contain_text(re.compile("The researcher's advice|Done\\."))
            assert "The researcher's advice" in replies(page).inner_text()
            expect(child.get_by_role("listitem")).to_have_count(3)
