import base64

import pytest

from tests.formats.files.apps import ASK, CITY, SAY, STEP
from tests.formats.files.apps import ui_message as message
from tests.formats.files.apps import ui_tool as tool
from tests.formats.files.support import (
    OUTLINE,
    lines,
    outline,
    read,
    read_clean,
    requests,
    save,
    user,
)

CALL = ("call", "weather", CITY)


def test_the_calls_of_one_step_stay_together(tmp_path):
    found = {"type": "dynamic-tool", "toolName": "weather", "output": {"mm": 3}}
    steps = STEP, tool("a", output="1"), tool("b", **found), STEP, tool("c", output=None), SAY
    assert outline(read_clean(save(tmp_path, [message("assistant", *steps)])).messages) == [
        ("assistant", CALL, CALL),
        ("user", ("result", "1"), ("result", '{"mm":3}')),
        ("assistant", CALL),
        ("user", ("result", "")),
        ("assistant", SAY),
    ]


@pytest.mark.parametrize(
    ("part", "results"),
    [
        (tool(state="output-error", errorText="down"), [("error", "down")]),
        (tool(state="output-denied"), [("error", "The user denied this call.")]),
        (
            tool(state="approval-responded", approval={"approved": False, "reason": "No"}),
            [("error", "No")],
        ),
        (tool(state="approval-responded", approval={"approved": True}), []),
        (tool(state="input-available"), []),
    ],
)
def test_a_calls_state_gives_its_result(tmp_path, part, results):
    messages = read_clean(save(tmp_path, [message("assistant", part)])).messages
    assert outline(messages) == [("assistant", CALL), *(("user", result) for result in results)]


def test_what_no_model_is_sent_is_counted(tmp_path):
    source, data = {"type": "source-url", "url": "PRIVATE"}, {"type": "data-map", "data": "PRIVATE"}
    reply = message("assistant", source, source, data, SAY, tool(state="input-streaming"))
    (found,), problems = read(save(tmp_path, [message("user", ASK), reply]))
    assert outline(found.messages) == [OUTLINE[0], OUTLINE[3]]
    assert [text.rpartition(": ")[2] for _, text in problems] == [
        "a 'source-url' part is for the page, and no model is sent it (2 times)",
        "a 'data-map' part is for the page, and no model is sent it",
        "a call whose arguments were cut off",
    ]
    assert "PRIVATE" not in requests(found.messages)


def test_uploads_are_read_or_reported(tmp_path):
    def file(media_type, url):
        return {"type": "file", "mediaType": media_type, "url": url}

    files = [
        file("image/png", "https://a.test/a.png"),
        file("text/plain", "data:text/plain;base64,SGlnaCB0aWRl"),
        file("audio/wav", "data:audio/wav;base64,AAAA"),
        file("image/png", "blob:https://a.test/1"),
    ]
    (found,), problems = read(save(tmp_path, [message("user", *files, "See")]))
    assert outline(found.messages) == [("user", ("image",), ("document",), "See")]
    assert (requests(found.messages).count("High tide"), len(problems)) == (4, 2)


INVOCATION = {
    "state": "result",
    "toolCallId": "c1",
    "toolName": "weather",
    "args": CITY,
    "result": "rain",
}
PARTS = [{"type": "tool-invocation", "toolInvocation": INVOCATION}, {"type": "text", "text": SAY}]


@pytest.mark.parametrize("parts", [{}, {"parts": PARTS}])
def test_version_4_reads_the_same(tmp_path, parts):
    reply = {"role": "assistant", "content": SAY, "toolInvocations": [INVOCATION]} | parts
    assert outline(read_clean(save(tmp_path, [user(ASK), reply])).messages) == OUTLINE


def test_the_parts_of_model_messages_may_stand_among_them(tmp_path):
    call = {"type": "tool-call", "toolCallId": "c1", "toolName": "weather", "args": CITY}
    result = {"type": "tool-result", "toolCallId": "c1", "result": "rain"}
    saved = [user(ASK), message("assistant", STEP, call, result, SAY)]
    assert outline(read_clean(save(tmp_path, saved)).messages) == OUTLINE


@pytest.mark.parametrize("as_lines", [False, True])
@pytest.mark.parametrize(
    ("chats", "expected"),
    [
        ("aba", {"a": "02", "b": "1"}),
        ([7, 8], {"chat-7": "0", "chat-8": "1"}),
        ("aa", {"chat": "01"}),
    ],
)
def test_a_table_of_messages_is_split_by_chat(tmp_path, as_lines, chats, expected):
    rows = [message("user", str(number)) | {"chatId": chat} for number, chat in enumerate(chats)]
    found, _ = read(save(tmp_path, lines(*rows) if as_lines else rows))
    assert {one.id: "".join(m.text for m in one.messages) for one in found} == expected


@pytest.mark.parametrize(
    ("encoding", "parameters"),
    [("utf-8-sig", ""), ("utf-16", ""), ("cp1252", ""), ("mac-roman", ";charset=macintosh")],
)
def test_an_uploaded_text_reads_the_same_however_it_was_saved(tmp_path, encoding, parameters):
    data = base64.b64encode("Un café noir".encode(encoding)).decode()
    file = {
        "type": "file",
        "mediaType": "text/csv",
        "url": f"data:text/csv{parameters};base64,{data}",
    }
    (document,) = read_clean(save(tmp_path, [message("user", file)])).messages[0].content
    assert document.extra["source"]["data"] == "Un café noir"
