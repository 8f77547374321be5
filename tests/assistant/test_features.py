"""Each feature of the page, in Chromium."""

import io
import re
from pathlib import Path
from urllib.parse import urljoin

from PIL import Image

from tests.assistant.support import (
    HELD,
    ask,
    box,
    button,
    chat_id,
    edit,
    expect,
    questions,
    replies,
    row,
    say,
    until,
)


def test_the_sidebar_shows_titles_and_status_live_from_another_worker(page, servers, hold):
    watcher = page.context.new_page()
    watcher.goto(servers[1].url)
    page.get_by_role("button", name="Tell me a story").dblclick()
    link = row(watcher, chat_id(page))
    expect(link).to_have_text("Tell me a storyWorking")
    hold.release()
    expect(link).to_have_text("Tell me a story")
    say(page, "Now an email")
    expect(link).to_have_text("Tell me a storyNeeds you")
    link.click()
    expect(questions(watcher)).to_have_text(["Tell me a story", "Now an email"])
    button(watcher, "New chat").click()
    expect(watcher.get_by_text("Hello, alice.")).to_be_visible()
    watcher.go_back()
    expect(button(watcher, "Approve")).to_be_visible()


def test_search_finds_a_message_and_opens_its_chat(page):
    ask(page, "First things")
    ask(page, "Where do <b>quokkas</b> live?")
    until(lambda: page.request.get(urljoin(page.url, "/chat/search?q=quokkas")).json()["hits"])
    button(page, "New chat").click()
    page.get_by_label("Search chats").fill("no-such-words")
    expect(page.get_by_text("No message has all of these words.")).to_be_visible()
    page.get_by_label("Search chats").fill("quokkas")
    hit = page.get_by_role("navigation", name="Search results").get_by_role("link")
    expect(hit).to_have_text("First thingsWhere do <b>quokkas</b> live?")
    hit.click()
    expect(questions(page)).to_have_count(2)


def attach(page, name, data, media_type="text/plain"):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach files").click()
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})


def test_files_are_sent_shown_and_kept_through_an_edit(page):
    Image.new("RGB", (12, 7)).save(png := io.BytesIO(), "PNG")
    attach(page, "<img src=x>.txt", b"Tea")
    attach(page, "wrong.txt", b"No")
    attach(page, "dot.png", png.getvalue(), "image/png")
    button(page, "Remove wrong.txt").click()
    ask(page, "")
    expect(replies(page)).to_contain_text(f"You attached {png.tell() + 3} bytes")
    edit(page, 0, "With words")
    expect(page.get_by_role("group", name="Versions")).to_have_text("2 / 2")
    page.reload()
    expect(page.get_by_alt_text("dot.png")).to_have_js_property("naturalWidth", 12)
    with page.expect_download() as download:
        page.get_by_role("link", name="<img src=x>.txt").click()
    assert Path(download.value.path()).read_bytes() == b"Tea"


def test_a_suggestion_sends_a_sample_file(page):
    page.get_by_role("button", name="What is in this file?").click()
    expect(page.get_by_role("link", name="notes.txt")).to_be_visible()
    expect(replies(page)).to_contain_text("You attached")


def test_a_refused_message_says_why_and_goes_back_to_the_composer(page, tmp_path):
    (tmp_path / "big.txt").write_bytes(b"x" * (10 * 2**20 + 1))
    page.locator("[type=file]").set_input_files(tmp_path / "big.txt")
    say(page, "Too much")
    expect(page.get_by_role("alert")).to_contain_text("over 10,485,760 bytes")
    expect(box(page)).to_have_value("Too much")
    expect(questions(page)).to_have_count(0)
    button(page, "Remove big.txt").click()
    ask(page, "Less")
    expect(questions(page)).to_have_text(["Less"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_regenerating_and_editing_keep_every_version(page):
    ask(page, "One")
    versions = replies(page).first.get_by_role("group", name="Versions")
    for count in (2, 3):
        button(page, "Regenerate").click()
        expect(versions).to_have_text(f"{count} / {count}")
    expect(replies(page)).to_contain_text("A third take")
    button(versions, "Previous version").click()
    expect(versions).to_have_text("2 / 3")
    expect(replies(page)).to_contain_text("another way")

    ask(page, "Two")
    edit(page, 0, "Uno")
    expect(questions(page)).to_have_text(["Uno"])
    expect(replies(page)).to_contain_text("a first try")
    button(page.get_by_role("article", name="You"), "Previous version").click()
    expect(questions(page)).to_have_text(["One", "Two"])
    page.reload()
    expect(page.get_by_role("group", name="Versions")).to_have_text(["1 / 2", "2 / 3"])


def test_queued_messages_wait_in_order_and_can_be_withdrawn(page, hold):
    say(page, "A story")
    expect(replies(page)).to_contain_text(HELD)
    queue = page.get_by_role("list", name="Queued messages").get_by_role("listitem")
    for count, text in enumerate(["Second", "Never mind", "Third"], 1):
        if text == "Third":
            attach(page, "a.txt", b"Tea")
        say(page, text)
        expect(queue).to_have_count(count)
    page.reload()
    button(queue.nth(1), "Withdraw").click()
    expect(queue).to_have_text(["QueuedSecond", "QueuedThird"])
    hold.release()
    expect(replies(page)).to_contain_text(["The end.", "I am a script", "attached 3 bytes"])
    expect(questions(page)).to_have_text(["A story", "Second", "Third"])
    expect(queue).to_have_count(0)


def test_stop_ends_the_run_and_marks_what_was_said(page, hold):
    say(page, "A story")
    expect(replies(page)).to_contain_text(HELD)
    button(page, "Stop").click()
    expect(replies(page)).to_have_text(re.compile(f"{HELD}\\s*Cut short$"))
    hold.release()
    ask(page, "Next")
    expect(replies(page).first).not_to_contain_text("The end.")


def test_the_second_click_of_a_double_click_spares_what_has_moved_under_it(page, hold):
    for text in ("A story", "Another story"):
        say(page, text)
        expect(replies(page)).to_contain_text(HELD)
    expect(button(page, "Withdraw")).to_be_visible()
    button(page, "Stop").click()
    expect(replies(page)).to_contain_text(["Cut short", HELD])
    for name in ("a.txt", "b.txt"):
        attach(page, name, b"Tea")
    button(page, "Remove a.txt").click()
    for name in ("Stop", "Remove b.txt"):
        button(page, name).hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
    assert button(page, "Remove b.txt").is_visible()
    hold.release()
    expect(replies(page).last).to_contain_text("The end.")


def test_an_approval_runs_the_edited_arguments_once(page):
    page.get_by_role("button", name="Email the team").click()
    page.get_by_role("textbox", name="to", exact=True).fill("ops@example.com")
    button(page, "Approve").dblclick()
    expect(replies(page)).to_contain_text("Done. Sent “Friday's demo” to ops@example.com.")
    expect(page.locator(".tool dd").first).to_have_text("ops@example.com")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_call_that_is_denied_or_stopped_does_not_run(page):
    say(page, "An email")
    button(page, "Deny").click()
    expect(button(page, "Regenerate")).to_be_enabled()
    expect(replies(page)).to_contain_text("I have not sent it")
    say(page, "Another email")
    expect(button(page, "Approve")).to_be_visible()
    button(page, "Stop").click()
    expect(page.locator(".tool .badge")).to_have_text(["Denied", "Stopped"])
    expect(button(page, "Approve")).to_have_count(0)
    ask(page, "Next")
    assert page.locator(".tool .badge").all_text_contents() == ["Denied", "Stopped"]


def test_a_tool_shows_its_progress_and_then_its_result(page):
    ask(page, "A timer for 1 second")
    expect(page.locator(".tool")).to_contain_text("The time is up.")
    say(page, "A timer for 600 seconds")
    expect(page.locator(".progress")).to_have_text(re.compile(r"^[1-9]\d* of 600 seconds"))
    expect(page.get_by_role("progressbar")).to_have_attribute("max", "600")
    button(page, "Stop").click()
    expect(page.get_by_role("progressbar")).to_have_count(0)
    expect(button(page, "Regenerate").last).to_be_enabled()
    expect(page.locator(".tool .badge")).to_have_text(["Done", "Stopped"], timeout=5000)


def test_a_sub_agent_streams_inside_its_card_and_stays_out_of_the_sidebar(page, hold):
    page.get_by_role("button", name="Research SQLite").click()
    child = page.locator(".tool").get_by_role("region", name="Sub-agent")
    expect(child).to_have_text("Sub-agentI compared the two on three points.")
    hold.release()
    expect(replies(page)).to_contain_text("The researcher's advice")
    page.reload()
    expect(child.get_by_role("listitem")).to_have_count(3)
    expect(page.locator(f'nav [href^="#{chat_id(page)}"]')).to_have_count(1)


def test_a_narrow_page_fits_and_works_by_keyboard(visit, servers):
    page = visit(servers[0], viewport={"width": 360, "height": 640})
    expect(box(page)).to_be_focused()
    page.keyboard.insert_text("x" * 300)
    page.keyboard.press("Shift+Enter")
    page.keyboard.insert_text("A story")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The end.")).to_be_in_viewport()
    assert questions(page).text_content() == "x" * 300 + "\nA story"
    assert page.locator("html, .scroller").evaluate_all(
        "(all) => all.every((one) => one.scrollWidth <= one.clientWidth)"
    )
    expect(row(page)).to_be_hidden()
    button(page, "Show chats").press("Enter")
    page.keyboard.press("Tab")
    expect(button(page, "New chat")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_text("Hello, alice.")).to_be_visible()
    expect(button(page, "New chat")).to_be_hidden()
