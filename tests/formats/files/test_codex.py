import pytest

from statebus import Usage
from statebus.formats import openai_responses
from statebus.formats.files import read_file
from tests.formats.files.apps import ASK, CALL_ITEM, FILES, OUTPUT_ITEM, SAY, TIME
from tests.formats.files.apps import codex_row as row
from tests.formats.files.apps import codex_says as says
from tests.formats.files.support import OUTLINE, lines, outline, read, read_clean, requests, save

HEADER = row("session_meta", id="chat-1")


def item(**fields):
    return row("response_item", **fields)


def rollout(folder, *rows):
    return read_clean(save(folder, lines(HEADER, *rows), "rollout.jsonl"))


def test_bookkeeping_is_counted_by_kind_and_is_no_fault(tmp_path):
    problems = []
    path = save(tmp_path, lines(*FILES["codex"]))
    (found,) = read_file(path, strict=True, on_problem=problems.append)
    assert found.metadata == {"cwd": "/app", "model": "gpt"}
    assert [(p.line, p.bookkeeping, p.text.partition(": ")[2]) for p in problems] == [
        (1, True, "Codex's settings and its own instructions (2 times)"),
        (3, True, "a Codex 'event_msg' record (3 times)"),
        (4, True, "a Codex 'ghost_snapshot' item"),
    ]


def test_an_item_of_a_type_that_only_codex_has_is_reported(tmp_path):
    rows = HEADER, says("user", ASK), item(type="plan_note", text="PRIVATE")
    (found,), [(_, text)] = read(save(tmp_path, lines(*rows)))
    assert (outline(found.messages), "'plan_note' item" in text) == (OUTLINE[:1], True)


def test_items_go_back_to_openai_as_they_came(tmp_path):
    items = [
        says("user", ASK)["payload"],
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"},
        {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done"},
        says("assistant", SAY)["payload"] | {"id": "msg_1", "phase": "final_answer"},
    ]
    found = rollout(tmp_path, *(item(**one, end_turn=None) for one in items))
    items[-1]["status"], items[-1]["content"][0]["annotations"] = "completed", []
    assert openai_responses.to_request(found.messages) == {"input": items}


def test_codexs_own_shapes_of_reasoning_shell_calls_and_failures_are_read(tmp_path):
    messages = rollout(
        tmp_path,
        says("user", ASK),
        item(type="reasoning", summary=[{"text": "Hm"}], content=None, encrypted_content=None),
        item(type="local_shell_call", call_id="c1", status="completed", action={"command": ["ls"]}),
        item(**OUTPUT_ITEM | {"output": {"content": "denied", "success": False}}),
    ).messages
    assert outline(messages)[1:] == [
        ("assistant", ("thinking", "Hm")),
        ("assistant", ("call", "local_shell", {"command": ["ls"]})),
        ("user", ("result", "denied")),
    ]
    assert "Hm" not in requests(messages)


@pytest.mark.parametrize("counts_first", [False, True])
def test_each_reply_has_its_usage_once(tmp_path, counts_first):
    def count(tokens, total):
        last = {"input_tokens": tokens, "cached_input_tokens": 4, "output_tokens": 2}
        info = {"last_token_usage": last, "total_token_usage": {"total_tokens": total}}
        return row("event_msg", type="token_count", info=info)

    order = -1 if counts_first else 1
    first, second = [item(**CALL_ITEM), count(10, 12)], [says("assistant", SAY), count(20, 34)]
    rows = says("user", ASK), *first[::order], item(**OUTPUT_ITEM), count(10, 12), *second[::order]
    assert [message.usage for message in rollout(tmp_path, *rows).messages[1::2]] == [
        Usage(10, 2, cache_read_tokens=4),
        Usage(20, 2, cache_read_tokens=4),
    ]


def test_turns_that_the_user_took_back_are_left_out(tmp_path):
    context = says("user", "<environment_context>/app</environment_context>")
    undone = says("user", "Oops"), says("assistant", "Eh?"), context
    back = row("event_msg", type="thread_rolled_back", num_turns=1)
    (found,), [(_, text)] = read(
        save(tmp_path, lines(HEADER, context, *undone, back, says("user", ASK)))
    )
    assert [message.source.kind for message in found.messages] == ["system", "user"]
    assert (found.messages[1].text, text.endswith("took back (3 times)")) == (ASK, True)


def test_a_fork_is_one_session_and_joined_files_are_two(tmp_path):
    fork = row("session_meta", id="fork", forked_from_id="chat-1")
    rows = fork, HEADER, says("user", "a"), fork, says("user", "b")
    found, _ = read(save(tmp_path, lines(*rows, row("session_meta", id="next"), says("user", "c"))))
    assert {one.id: [m.text for m in one.messages] for one in found} == {
        "fork": ["a", "b"],
        "next": ["c"],
    }


def test_an_encrypted_compaction_leaves_the_history_whole(tmp_path):
    history = [says("user", "a")["payload"], {"type": "compaction", "encrypted_content": "gAAA"}]
    compacted = row("compacted", message="", replacement_history=history)
    whole = rollout(
        tmp_path, says("user", "a"), says("assistant", "b"), compacted, says("user", "c")
    )
    assert [message.text for message in whole.messages] == ["a", "b", "c"]
    assert [m.text for m in rollout(tmp_path, compacted, says("user", "c")).messages] == ["a", "c"]


def test_the_first_rollouts_had_no_envelopes(tmp_path):
    header, state = (
        {"id": "chat-1", "timestamp": TIME, "instructions": None},
        {"record_type": "state"},
    )
    items = says("user", ASK)["payload"], CALL_ITEM, OUTPUT_ITEM, says("assistant", SAY)["payload"]
    found = read_clean(save(tmp_path, lines(header, state, *items, state)))
    assert (found.id, found.format, outline(found.messages)) == ("chat-1", "codex", OUTLINE)


def test_the_fields_that_the_api_requires_and_codex_omits_are_filled_in(tmp_path):
    image = {"type": "input_image", "image_url": "https://a.test/map.png"}
    reply = says("assistant", SAY)
    reply["payload"]["id"] = "msg_1"
    messages = rollout(tmp_path, item(type="message", role="user", content=[image]), reply).messages
    asked, said = openai_responses.to_request(messages)["input"]
    assert (asked["content"][0]["detail"], said["status"]) == ("auto", "completed")
    assert SAY in requests(messages)
