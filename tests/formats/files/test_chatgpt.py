import pytest

from statebus import Message, StateBus
from statebus.formats.files import import_file
from tests.formats.files.apps import FILES, chatgpt
from tests.formats.files.apps import chatgpt_message as message
from tests.formats.files.support import outline, read, read_clean, requests, save


def content(kind, **fields):
    return {"content_type": kind, **fields}


def messages_of(folder, *messages):
    return read_clean(save(folder, [chatgpt(*messages)])).messages


def test_the_title_the_model_and_a_messages_own_fields_are_kept(tmp_path):
    found = read_clean(save(tmp_path, FILES["chatgpt"]))
    assert (found.metadata, found.messages[-1].source.model) == ({"title": "Rain"}, "gpt")
    assert found.messages[0].metadata["metadata"] == {"request_id": "PRIVATE"}


@pytest.mark.parametrize(
    "told",
    [
        message(
            "user",
            content("user_editable_context", user_profile="I sail.", user_instructions="Be brief."),
        ),
        message("system", "", user_context_message_data={"a": "I sail.", "b": "Be brief."}),
    ],
)
def test_custom_instructions_become_the_system_prompt(tmp_path, told):
    assert outline(messages_of(tmp_path, told, message("user", "Hi"))) == [
        ("system", "I sail.\n\nBe brief."),
        ("user", "Hi"),
    ]


def test_all_that_a_tool_says_to_one_call_is_one_result(tmp_path):
    messages = messages_of(
        tmp_path,
        message("user", "Tide?"),
        message("assistant", content("thoughts", thoughts=[{"summary": "Plan", "content": "Go"}])),
        message("assistant", "mclick([0, 1])", "web.run"),
        message("tool", content("tether_browsing_display", result="", summary=""), name="web"),
        message("tool", content("tether_quote", text="Noon", url="a.test"), name="web"),
        message("tool", content("tether_quote", text="Dusk", url="b.test"), name="web"),
        message("assistant", content("code", text="1/0"), "python"),
        message("tool", content("system_error", name="Died", text="Reset"), name="python"),
    )
    assert outline(messages)[1:] == [
        ("assistant", ("thinking", "Plan\n\nGo")),
        ("assistant", ("call", "web.run", {"input": "mclick([0, 1])"})),
        ("user", ("result", "Noon\n\nDusk")),
        ("assistant", ("call", "python", {"input": "1/0"})),
        ("user", ("error", "Reset")),
    ]
    assert all(url in str(messages[3].metadata) for url in ("a.test", "b.test"))
    assert "Dusk" in requests(messages)


def test_results_go_to_the_call_of_their_tool(tmp_path):
    calls = [message("assistant", "{}", tool) for tool in "ab"]
    *asked, second, first = messages_of(
        tmp_path, *calls, *(message("tool", t, name=t) for t in "ba")
    )
    answered = [result.tool_results[0].tool_use_id for result in (first, second)]
    assert answered == [call.tool_calls[0].id for call in asked]


def test_what_a_tool_says_unasked_is_text_and_answers_no_earlier_call(tmp_path):
    export = chatgpt(
        message("assistant", "{}", "bio"),
        message("user", "Read this"),
        message("tool", content("tether_quote", text="Page 1"), name="file_search"),
    )
    (found,), [(_, text)] = read(save(tmp_path, [export]))
    assert outline(found.messages)[-1] == ("user", "Result of file_search:\n", "Page 1")
    assert "kept as text" in text


def test_each_kind_that_is_left_out_is_counted_over_the_whole_export(tmp_path):
    image = content("image_asset_pointer", asset_pointer="sediment://file_1")
    spoken = content("audio_transcription", text="Look")
    asks = message("user", content("multimodal_text", parts=[image, spoken]))
    odd = message("assistant", content("hologram", frames=3))
    found, problems = read(save(tmp_path, [chatgpt(asks, odd, id=f"c{n}") for n in range(30)]))
    assert [outline(one.messages) for one in found] == [[("user", "Look")]] * 30
    assert found[0].messages[0].metadata["part_fields"] == [{"part": image}]
    assert sorted(text.partition(": ")[2] for _, text in problems) == [
        "skipped 1 of the message's parts: the 'image_asset_pointer' names a file that is kept "
        "elsewhere (30 times)",
        "skipped: the content type 'hologram' has no text (30 times)",
    ]


@pytest.mark.parametrize(("leaf", "reply"), [("n2", "Hello"), ("other", "Hey"), (None, "Hey")])
def test_the_branch_that_was_shown_is_read(tmp_path, leaf, reply):
    export = chatgpt(message("user", "Hi"), message("assistant", "Hello")) | {"current_node": leaf}
    export["mapping"]["other"] = {"parent": "n1", "message": message("assistant", "Hey")}
    (found,), [(_, text)] = read(save(tmp_path, [export]))
    assert outline(found.messages) == [("user", "Hi"), ("assistant", reply)]
    assert text.endswith("skipped: an abandoned branch")


@pytest.mark.anyio
async def test_a_session_that_holds_the_exports_blank_message_is_still_the_same_chat(tmp_path):
    export = chatgpt(message("system", ""), message("user", "Hi"), message("assistant", "Hello"))
    async with StateBus() as bus:
        for stored in Message.system(""), Message.user("Hi"):
            await bus.session("chat-1").add_message(stored)
        report = await import_file(bus, save(tmp_path, [export]), strict=True)
    assert (report.sessions, report.added) == (("chat-1",), 1)


def test_thinking_that_is_saved_as_a_tools_message_is_thinking(tmp_path):
    messages = messages_of(
        tmp_path,
        message("user", "Tide?"),
        message("tool", "", name="a8km123"),
        message("assistant", "tide()", "python"),
        message("tool", "Weighing", name="a8km123"),
        message("tool", "12:00", name="python"),
    )
    assert outline(messages)[2:] == [
        ("assistant", ("thinking", "Weighing")),
        ("user", ("result", "12:00")),
    ]
    assert "Weighing" not in requests(messages)


def test_what_another_tool_says_is_no_part_of_a_result(tmp_path):
    export = chatgpt(
        message("assistant", "tide()", "python"),
        message("tool", "12:00", name="python"),
        message("tool", "Page 1", name="file_search"),
    )
    (found,), _ = read(save(tmp_path, [export]))
    assert outline(found.messages)[1:] == [
        ("user", ("result", "12:00")),
        ("user", "Result of file_search:\n", "Page 1"),
    ]


def test_an_upload_that_is_only_named_is_reported(tmp_path):
    asks = message("user", "Compare", attachments=[{"name": "a.pdf"}, {"name": "b.csv"}])
    _, [(_, text)] = read(save(tmp_path, [chatgpt(asks)]))
    assert text.endswith("of which the export has only the name (2 times)")
