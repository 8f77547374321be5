import pytest

from tests.formats.files.apps import FILES, claude_ai
from tests.formats.files.apps import claude_message as message
from tests.formats.files.apps import claude_part as part
from tests.formats.files.support import OUTLINE, outline, read, read_clean, requests, save

ROOT = "00000000-0000-4000-8000-000000000000"


def test_each_round_of_tools_in_a_reply_is_a_call_and_a_result(tmp_path):
    page = {"type": "knowledge", "title": "Tides", "url": "a.test", "text": "Noon", "metadata": {}}
    reply = message(
        "2",
        "assistant",
        part("thinking", thinking="Hm", summaries=[], signature="PRIVATE"),
        "Looking.",
        part("tool_use", id="t1", name="search", input={}),
        part("tool_result", tool_use_id="t1", name="search", content=[page], is_error=False),
        part("tool_use", id="t2", name="drive:open", input={}),
        part("tool_result", tool_use_id="t2", content=[{"type": "link", "to": 1}], is_error=True),
        "Noon.",
    )
    messages = read_clean(
        save(tmp_path, [claude_ai(message("1", "human", "Tide?"), reply)])
    ).messages
    assert outline(messages)[1:] == [
        ("assistant", ("thinking", "Hm"), "Looking.", ("call", "search", {})),
        ("user", ("result", "Tides\na.test\nNoon")),
        ("assistant", ("call", "drive:open", {})),
        ("user", ("error", '{"type":"link","to":1}')),
        ("assistant", "Noon."),
    ]
    assert "PRIVATE" not in requests(messages)


def test_an_attachments_text_is_sent_and_a_missing_file_is_reported(tmp_path):
    attachments = [{"file_name": "tides.txt", "extracted_content": "High at noon"}]
    files = [{"file_name": name} for name in ("tides.txt", "a.png", "b.png")]
    asks = message("1", "human", "Read", attachments=attachments, files=files)
    (found,), [(_, text)] = read(save(tmp_path, [claude_ai(asks)]))
    assert (found.messages[0].text, requests(found.messages).count("High at noon")) == ("Read", 4)
    assert text.endswith("of which the export has only the name (2 times)")


@pytest.mark.parametrize(("leaf", "texts"), [(None, ["q", "new"]), ("2", ["q", "old"])])
def test_the_branch_that_was_shown_or_else_the_newest_is_read(tmp_path, leaf, texts):
    export = claude_ai(
        message("1", "human", "q", parent_message_uuid=ROOT),
        message("2", "assistant", "old", parent_message_uuid="1"),
        message("3", "assistant", "new", parent_message_uuid="1"),
        current_leaf_message_uuid=leaf,
    )
    (found,), [(_, text)] = read(save(tmp_path, export))
    assert ([m.text for m in found.messages], "abandoned" in text) == (texts, True)


@pytest.mark.parametrize("parent", [ROOT, "deleted"])
def test_links_that_say_nothing_cost_no_message(tmp_path, parent):
    chat = [message(uuid, "human", uuid, parent_message_uuid=parent) for uuid in "123"]
    assert [m.text for m in read_clean(save(tmp_path, claude_ai(*chat))).messages] == list("123")


def test_an_older_export_has_only_text_and_an_empty_chat_is_no_fault(tmp_path):
    old = claude_ai({"uuid": "1", "sender": "human", "text": "Hi", "content": []})
    found = read_clean(save(tmp_path, [claude_ai(uuid="empty"), old]))
    assert (found.metadata, outline(found.messages)) == ({"name": "Rain"}, [("user", "Hi")])


def test_messages_that_were_taken_out_of_their_chat_read_the_same(tmp_path):
    messages = FILES["claude_ai"][0]["chat_messages"]
    assert outline(read_clean(save(tmp_path, messages)).messages) == OUTLINE


def test_an_image_beside_an_attachment_is_reported(tmp_path):
    pasted = {"file_name": "notes.txt", "extracted_content": "Low tide"}
    asks = message("a", "human", "See", attachments=[pasted], files=[{"file_name": "map.png"}])
    _, [(_, text)] = read(save(tmp_path, [claude_ai(asks)]))
    assert text.endswith("of which the export has only the name")


def test_the_apps_own_prompt_is_bookkeeping(tmp_path):
    asks = message("a", "human", "Hi", {"type": "injected_prompt_block", "prompt": "PRIVATE"})
    assert outline(read_clean(save(tmp_path, [claude_ai(asks)])).messages) == [("user", "Hi")]
