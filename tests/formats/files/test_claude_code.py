import pytest

from statebus import StateBus
from statebus.formats.files import import_file
from tests.formats.files.support import lines, outline, read, read_clean, save


def record(uuid, parent, kind, message, **more):
    base = {
        "type": kind,
        "uuid": uuid,
        "parentUuid": parent,
        "sessionId": "s",
        "isSidechain": False,
    }
    return base | {"message": {"role": kind, **message}} | more


def says(uuid, parent, text, **more):
    return record(uuid, parent, "user", {"content": text}, **more)


def replies(uuid, parent, block, reply=None, tokens=1, **more):
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    usage = {"input_tokens": 10, "output_tokens": tokens}
    message = {"id": reply or uuid, "type": "message", "model": "m", "usage": usage}
    return record(uuid, parent, "assistant", message | {"content": [block]}, **more)


def call(name):
    return {"type": "tool_use", "id": name, "name": name, "input": {}}


def result(uuid, parent, name):
    return says(uuid, parent, [{"type": "tool_result", "tool_use_id": name, "content": name}])


PARALLEL = [
    says("q", None, "Go"),
    replies("a1", "q", "Looking", "m1"),
    replies("a2", "a1", call("x"), "m1"),
    result("rx", "a2", "x"),
    replies("a3", "a2", call("y"), "m1"),
    replies("a4", "a3", call("z"), "m1", tokens=30),
    result("rz", "a4", "z"),
    result("ry", "a3", "y"),
    replies("end", "ry", "Done"),
]
JOINED = [
    ("user", "Go"),
    ("assistant", "Looking", *(("call", name, {}) for name in "xyz")),
    *(("user", ("result", name)) for name in "xzy"),
    ("assistant", "Done"),
]


def test_split_messages_are_joined_and_parallel_calls_kept(tmp_path):
    found = read_clean(save(tmp_path, lines(*PARALLEL)))
    assert (found.id, found.format, outline(found.messages)) == ("s", "claude_code", JOINED)
    assert found.messages[1].usage.total_tokens == 40


def test_abandoned_branches_are_left_out_and_reported(tmp_path):
    abandoned = [says("b", "end", "Oops"), replies("b1", "b", call("w")), result("b2", "b1", "w")]
    (found,), problems = read(save(tmp_path, lines(*PARALLEL, *abandoned, says("c", "end", "On"))))
    assert outline(found.messages) == [*JOINED, ("user", "On")]
    assert problems == [(10, "skipped 3 of the records from here: an abandoned branch")]


@pytest.mark.parametrize("named", [False, True])
def test_interleaved_sub_agents_are_sessions_of_their_own(tmp_path, named):
    one, two = ({"isSidechain": True} | ({"agentId": id} if named else {}) for id in ("u", "v"))
    side = [
        *(says("u", None, "One", **one), says("v", None, "Two", **two)),
        *(replies("u1", "u", "1", **one), replies("v1", "v", "2", **two)),
    ]
    found, problems = read(save(tmp_path, lines(*PARALLEL[:3], *side, *PARALLEL[3:])))
    assert {thread.id: outline(thread.messages) for thread in found} == {
        "s": JOINED,
        "s-agent-u": [("user", "One"), ("assistant", "1")],
        "s-agent-v": [("user", "Two"), ("assistant", "2")],
    }
    assert (found[1].metadata, problems) == ({"parent_session": "s"}, [])


def test_the_thread_holds_across_bookkeeping_compaction_and_resuming(tmp_path):
    records = [
        {"type": "summary", "summary": "x", "leafUuid": "q"},
        {"type": "file-history-snapshot", "messageId": "q", "snapshot": {}},
        {"type": "permission-mode", "permissionMode": "default", "sessionId": "s"},
        says("q", None, "One"),
        {"type": "progress", "uuid": "p", "parentUuid": "q", "sessionId": "s"},
        {
            "type": "system",
            "uuid": "c",
            "parentUuid": None,
            "logicalParentUuid": "p",
            "content": "",
        },
        says("q", None, "One"),
        says("r", "c", "Two"),
        says("t", "r", "Three", sessionId="resumed"),
    ]
    found = read_clean(save(tmp_path, lines(*records)))
    assert (found.id, [m.text for m in found.messages]) == ("resumed", ["One", "Two", "Three"])


def test_a_message_in_a_record_of_an_unknown_type_is_reported(tmp_path):
    odd = {
        "type": "guest",
        "uuid": "b",
        "sessionId": "s",
        "message": {"role": "user", "content": ""},
    }
    (found,), [(line, text)] = read(save(tmp_path, lines(says("a", None, "One"), odd)))
    assert (len(found.messages), line, "'guest'" in text) == (1, 2, True)


def test_a_lost_line_does_not_cut_off_what_came_before(tmp_path):
    text = lines(says("a", None, "One")) + '{"type": "us\n' + lines(says("c", "b", "Three"))
    (found,), [(line, _)] = read(save(tmp_path, text))
    assert ([message.text for message in found.messages], line) == (["One", "Three"], 2)


@pytest.mark.anyio
async def test_importing_after_every_line_gives_one_whole_session(tmp_path):
    async with StateBus() as bus:
        for end in [*range(1, len(PARALLEL) + 1), 2, 4]:
            report = await import_file(bus, save(tmp_path, lines(*PARALLEL[:end])), strict=True)
            assert report.sessions == ("s",)
        assert outline((await bus.session("s").snapshot()).messages) == JOINED


@pytest.mark.parametrize(
    ("links", "parent"),
    [
        ({"uuid": "t", "parentUuid": "ry"}, "t"),
        ({"uuid": "t", "parentUuid": "rz"}, "ry"),
        ({}, "ry"),
    ],
)
def test_a_prompt_typed_while_a_tool_ran_is_kept(tmp_path, links, parent):
    attachment = {"type": "queued_command", "prompt": "Hurry"}
    typed = {"type": "attachment", "sessionId": "s", "attachment": attachment} | links
    found = read_clean(save(tmp_path, lines(*PARALLEL[:-1], typed, replies("e", parent, "Done"))))
    assert outline(found.messages) == [*JOINED[:-1], ("user", "Hurry"), JOINED[-1]]


def test_a_result_that_is_written_last_abandons_nothing(tmp_path):
    found = read_clean(save(tmp_path, lines(*PARALLEL[:3], *PARALLEL[4:], PARALLEL[3])))
    assert outline(found.messages) == [*JOINED[:2], *JOINED[3:], JOINED[2]]


def test_editing_the_first_prompt_abandons_all_that_came_before(tmp_path):
    (found,), problems = read(save(tmp_path, lines(*PARALLEL, says("again", None, "Stay"))))
    assert outline(found.messages) == [("user", "Stay")]
    assert problems == [(1, "skipped 9 of the records from here: an abandoned branch")]


def test_a_summary_with_no_parent_abandons_nothing(tmp_path):
    summary = says("c", None, "So far", isCompactSummary=True)
    found = read_clean(save(tmp_path, lines(*PARALLEL, summary)))
    assert outline(found.messages) == [*JOINED, ("user", "So far")]


def test_records_that_never_name_a_parent_go_by_the_files_order(tmp_path):
    records = [says("a", None, "1"), replies("b", None, "2"), says("c", None, "3")]
    assert [m.text for m in read_clean(save(tmp_path, lines(*records))).messages] == list("123")


def test_titles_are_kept_and_what_claude_code_wrote_itself_is_marked(tmp_path):
    title = {"type": "summary", "summary": "Errands", "leafUuid": "b"}
    records = [title, says("a", None, "Caveat", isMeta=True), says("b", "a", "Go")]
    found = read_clean(save(tmp_path, lines(*records)))
    assert found.metadata == {"title": "Errands"}
    assert [message.source.kind for message in found.messages] == ["system", "user"]
    renamed = {"type": "custom-title", "customTitle": "Mine", "sessionId": "s"}
    assert read_clean(save(tmp_path, lines(*records, renamed))).metadata == {"title": "Mine"}


@pytest.mark.parametrize(
    "written",
    [
        "<local-command-stdout>Set model</local-command-stdout>",
        [{"type": "text", "text": "[Request interrupted by user for tool use]"}],
    ],
)
def test_what_the_app_wrote_as_a_user_message_has_the_source_system(tmp_path, written):
    rows = says("a", None, "Go"), says("b", "a", written)
    messages = read_clean(save(tmp_path, lines(*rows))).messages
    assert [message.source.kind for message in messages] == ["user", "system"]
