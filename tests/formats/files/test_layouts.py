"""Where conversations are found in a file, and what they are called."""

from datetime import UTC, datetime

import pytest

from statebus.formats import openai_chat
from statebus.formats.files import read_file
from tests.formats.files.support import (
    CHAT,
    OUTLINE,
    answers,
    asks,
    assistant,
    lines,
    outline,
    read,
    read_clean,
    save,
    user,
)


@pytest.mark.parametrize(
    "key", ["messages", "input", "history", "conversation", "chat_history", "traj", "anything"]
)
def test_the_list_is_found_under_a_key(tmp_path, key):
    for data in {key: CHAT, "tools": [{"type": "function"}]}, {"request": {"body": {key: CHAT}}}:
        assert outline(read_clean(save(tmp_path, data)).messages) == OUTLINE


@pytest.mark.parametrize(
    ("name", "data", "ids"),
    [
        ("a.jsonl", lines({"messages": CHAT}), ["a-1"]),
        ("a.jsonl", lines(CHAT, {"messages": CHAT}), ["a-1", "a-2"]),
        ("a.json", [CHAT, CHAT], ["a-1", "a-2"]),
        ("a.json", {"data": [{"id": "x", "chat": CHAT}, {"id": 7, "chat": CHAT}]}, ["x", "a-2"]),
        ("a.json", {"ann": CHAT, "bob": {"messages": CHAT}}, ["a-ann", "a-bob"]),
        ("a.json", {"session_id": "s", "messages": CHAT}, ["s"]),
        ("a.jsonl", lines(*(m | {"session_id": s} for m in CHAT for s in "xy")), ["x", "y"]),
        ("a.json", [m | {"conversation_id": s} for m in CHAT for s in "xy"], ["x", "y"]),
    ],
    ids=range(8),
)
def test_each_conversation_is_found_and_named(tmp_path, name, data, ids):
    found = list(read_file(save(tmp_path, data, name), strict=True))
    assert [(one.id, outline(one.messages)) for one in found] == [(id, OUTLINE) for id in ids]


def test_a_broken_line_renames_no_later_conversation(tmp_path):
    found, _ = read(save(tmp_path, lines(CHAT) + '[{"role\n\n' + lines(CHAT), "a.jsonl"))
    assert [one.id for one in found] == ["a-1", "a-3"]


RESPONSES = {
    "chat": {"object": "chat.completion", "choices": [{"message": assistant("It rains.")}]},
    "anthropic": {
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [{"type": "text", "text": "It rains."}],
    },
    "responses": {
        "object": "response",
        "output": [
            {
                "type": "message",
                "id": "msg_1",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "It rains."}],
            }
        ],
    },
}


@pytest.mark.parametrize("response", RESPONSES.values(), ids=RESPONSES)
def test_a_providers_response_continues_its_request(tmp_path, response):
    request = {"messages": CHAT[:3]}
    for data in (
        [*CHAT[:3], response],
        request | {"response": response},
        {"request": request, "response": response},
        lines(request, response),
        lines(*CHAT[:3], response),
    ):
        assert outline(read_clean(save(tmp_path, data)).messages) == OUTLINE


def test_a_line_with_both_request_and_response_stands_alone(tmp_path):
    exchange = {"messages": CHAT[:3]} | RESPONSES["chat"]
    found = read_file(save(tmp_path, lines(exchange, exchange)), strict=True)
    assert [outline(one.messages) for one in found] == [OUTLINE, OUTLINE]


def test_a_responses_usage_is_kept(tmp_path):
    response = RESPONSES["chat"] | {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}
    assert read_clean(save(tmp_path, [user("a"), response])).messages[1].usage.total_tokens == 7


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ({"messages": CHAT, "rejected": [assistant("No.")]}, "a second list of messages"),
        ([{"messages": CHAT}, {"notes": "x"}], "[1]: skipped: no messages"),
        ([*CHAT, 5], "[4]: skipped: 5 is not a message"),
        ([*CHAT, {"role": "user"}], "has no content"),
        ([*CHAT, user(5)], "must be a list, not int"),
        ([*CHAT, {"type": "metrics", "cost": 1}], "[4]: skipped: 'role' is missing"),
        ([*CHAT, user([{"video": "x"}])], "['video'] cannot be read"),
        ([*CHAT, answers("c1") | {"tool_call_id": ["a", "b"]}], "names 2 calls"),
        ([*CHAT[:3], {"choices": [{"message": CHAT[3]}] * 2}], "every choice"),
        ([*CHAT[:3], CHAT[3] | {"toolInvocations": [{}]}], "not read as tool calls"),
    ],
    ids=range(10),
)
def test_what_is_left_out_is_reported(tmp_path, data, complaint):
    (found,), [(_, text)] = read(save(tmp_path, data))
    assert outline(found.messages) == OUTLINE
    assert complaint in text


def test_a_result_with_no_call_is_kept_as_text(tmp_path):
    (found,), problems = read(save(tmp_path, lines(answers("gone", "sun"), *CHAT, answers("c1"))))
    first, *middle, last = outline(found.messages)
    assert (first, middle) == (("user", "Result of gone:\n", "sun"), OUTLINE)
    assert last == ("user", "Result of c1:\n", "rain")
    assert [(line, "answers no open call" in text) for line, text in problems] == [
        (1, True),
        (6, True),
    ]


def test_extra_keys_become_metadata_and_stay_out_of_requests(tmp_path):
    result = {"role": "tool", "content": "rain", "tool_call_ids": ["c1"]}
    saved = [message | {"agent": "main"} for message in [*CHAT[:2], result, CHAT[3]]]
    messages = read_clean(save(tmp_path, {"history": saved})).messages
    assert [message.metadata for message in messages] == [{"agent": "main"}] * 4
    assert openai_chat.to_request(messages) == {"messages": CHAT}


def test_arguments_that_are_not_json_stay_raw(tmp_path):
    (call,) = read_clean(save(tmp_path, [asks("c", '{"ci')])).messages[0].tool_calls
    assert call.arguments == '{"ci'


@pytest.mark.parametrize(
    "time",
    [
        *("2025-01-02T03:04:05Z", "2025-01-02 08:34:05+0530", "2025-01-02T03:04:05"),
        *(1735787045, 1735787045000, "1735787045.0"),
    ],
)
def test_times_are_read_in_their_usual_forms(tmp_path, time):
    (message,) = read_clean(save(tmp_path, [user("a") | {"timestamp": time}])).messages
    assert message.timestamp == datetime(2025, 1, 2, 3, 4, 5, tzinfo=UTC)


def test_an_ambiguous_time_is_reported_and_the_message_kept(tmp_path):
    (found,), [(_, text)] = read(save(tmp_path, [user("a") | {"timestamp": "01/02/2025"}]))
    assert found.messages[0].text == "a"
    assert "'01/02/2025' is not ISO 8601" in text


def test_times_that_cannot_be_read_are_one_kind_of_problem(tmp_path):
    _, [(_, text)] = read(save(tmp_path, [user("a") | {"timestamp": f"day {n}"} for n in range(9)]))
    assert "'day 0'" in text and text.endswith("(9 times)")


def test_our_own_messages_come_back_equal(tmp_path):
    messages = openai_chat.from_request(CHAT)
    path = save(tmp_path, lines(*(message.to_dict() for message in messages)))
    assert list(read_clean(path).messages) == messages
