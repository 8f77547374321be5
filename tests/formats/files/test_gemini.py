"""Gemini's API, its CLI and AI Studio."""

import pytest
from google.genai import types

from statebus import Message, StateBus, ToolResultBlock, ToolUseBlock, Usage
from statebus.formats import gemini
from statebus.formats.files import import_file
from tests.formats.files.apps import ASK, CITY, FILES, SAY, ai_studio
from tests.formats.files.apps import GEMINI_HEADER as HEADER
from tests.formats.files.apps import gemini_answer as answer
from tests.formats.files.apps import gemini_call as call
from tests.formats.files.apps import gemini_row as row
from tests.formats.files.support import OUTLINE, lines, outline, read, read_clean, requests, save

CALL = ("call", "weather", CITY)
SIGNED = {"functionCall": {"name": "weather", "args": CITY}, "thoughtSignature": "U0lH"}
ANSWER = {"functionResponse": {"name": "weather", "response": {"mm": 3}}}
CONTENTS = [
    {"role": "user", "parts": [{"text": ASK}]},
    {"role": "model", "parts": [{"text": "Hm", "thought": True}, SIGNED]},
    {"role": "user", "parts": [ANSWER]},
]


@pytest.mark.parametrize(
    "prompt",
    [
        {"systemInstruction": {"parts": [{"text": "Be brief."}]}},
        {"system_instruction": {"parts": {"text": "Be brief."}, "role": "user"}},
        {"config": {"system_instruction": "Be brief."}},
    ],
)
def test_a_request_goes_back_with_its_prompt_and_its_signatures(tmp_path, prompt):
    messages = read_clean(save(tmp_path, {"contents": CONTENTS} | prompt)).messages
    config = {"system_instruction": "Be brief."}
    assert gemini.to_request(messages) == {"contents": CONTENTS, "config": config}


def test_what_the_sdk_dumps_reads_the_same(tmp_path):
    dumped = [types.Content.model_validate(one).model_dump(mode="json") for one in CONTENTS]
    messages = read_clean(save(tmp_path, lines(*dumped))).messages
    assert gemini.to_request(messages) == {"contents": CONTENTS}


def test_a_response_continues_its_request(tmp_path):
    counts = {"promptTokenCount": 9, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}
    reply = {"content": CONTENTS[1], "finishReason": "STOP"}
    response = {"candidates": [reply], "usageMetadata": counts, "modelVersion": "gemini-pro"}
    request = {"contents": CONTENTS[:1]}
    for saved in lines(request, response), request | response, request | {"response": response}:
        messages = read_clean(save(tmp_path, saved)).messages
        assert gemini.to_request(messages) == {"contents": CONTENTS[:2]}
        assert messages[1].usage == Usage(9, 7, reasoning_tokens=5)
        assert messages[1].source.model == "gemini-pro"


def test_a_cli_session_may_be_one_object_or_a_bare_list(tmp_path):
    tokens = {"input": 9, "output": 2, "cached": 4, "thoughts": 5, "tool": 0, "total": 16}
    asks = row("2", "gemini", "", toolCalls=[call(result=[answer()])], tokens=tokens)
    rows = [row("1", "user", ASK), asks, row("3", "gemini", SAY)]
    for saved in rows, {"sessionId": "s", "messages": rows}:
        messages = read_clean(save(tmp_path, saved)).messages
        assert outline(messages) == OUTLINE
        assert messages[1].usage == Usage(9, 7, cache_read_tokens=4, reasoning_tokens=5)


def test_the_clis_thoughts_and_failed_calls_are_read(tmp_path):
    calls = [call("a", status="cancelled"), call("b", status="error", result="down")]
    reply = row(
        "2", "gemini", "", thoughts=[{"subject": "Plan", "description": "Go"}], toolCalls=calls
    )
    messages = read_clean(save(tmp_path, lines(HEADER, row("1", "user", ASK), reply))).messages
    assert outline(messages)[1:] == [
        ("assistant", ("thinking", "Plan\n\nGo"), CALL, CALL),
        ("user", ("error", "cancelled"), ("error", "down")),
    ]
    assert "PRIVATE" not in requests(messages)


def test_a_call_or_a_result_that_the_cli_wrote_twice_is_read_once(tmp_path):
    asked = [{"functionCall": {"id": id, "name": "weather", "args": CITY}} for id in "ab"]
    both = [answer("a", "1"), answer("b", "2")]
    changes = {
        "id": "1",
        "content": asked,
        "toolCalls": [{"id": id, "result": both} for id in "ab"],
    }
    reply = row("1", "gemini", "", toolCalls=[call("a"), call("b")])
    saved = lines(HEADER, reply, {"$patch": {"updates": [changes]}}, row("2", "user", both))
    assert outline(read_clean(save(tmp_path, saved)).messages) == [
        ("assistant", CALL, CALL),
        ("user", ("result", "1"), ("result", "2")),
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"$rewindTo": "b"},
        {"$patch": {"removeIds": ["b", "c"]}},
        {"$set": {"messages": [row("a", "user", "a")]}},
    ],
)
def test_messages_that_the_cli_took_out_are_left_out_and_counted(tmp_path, change):
    a, b, c, d = (row(text, "user", text) for text in "abcd")
    saved = lines(HEADER, a, b, c, change, d, {"$set": {"summary": "Letters"}})
    (found,), [(_, text)] = read(save(tmp_path, saved))
    assert ([m.text for m in found.messages], found.metadata) == (["a", "d"], {"title": "Letters"})
    assert text.endswith("(2 times)")


def test_ai_studios_chunks_make_one_reply(tmp_path):
    streamed = [{"text": SAY}, {"text": "", "thoughtSignature": "U0lH"}]
    code = {"executableCode": {"language": "PYTHON", "code": "1"}}
    image = {"mimeType": "image/png", "data": "iVBORw0KGgo="}
    prompt = ai_studio(
        {"role": "user", "text": "", "inlineImage": image},
        {"role": "model", "text": "Hm", "isThought": True, "tokenCount": 1},
        {"role": "model", "parts": [code], "tokenCount": 2, **code},
        {"role": "model", "text": SAY, "parts": streamed, "finishReason": "STOP"},
        {"role": "user", "text": "Thanks", "tokenCount": 3},
        systemInstruction={"text": "Be brief."},
    )
    found = read_clean(save(tmp_path, prompt, "Rain"))
    request = gemini.to_request(found.messages)
    assert request["config"] == {"system_instruction": "Be brief."}
    assert request["contents"][1]["parts"] == [{"text": "Hm", "thought": True}, code, *streamed]
    assert (found.id, found.metadata) == ("Rain", {"model": "models/gemini"})
    assert found.messages[1].content[0].data == image["data"]
    assert [message.metadata for message in found.messages[2:]] == [
        {"tokenCount": 1, "finishReason": "STOP", "part_fields": [{"tokenCount": 2}]},
        {"tokenCount": 3},
    ]


def test_ai_studios_edited_text_wins_and_files_on_drive_are_counted(tmp_path):
    edited = FILES["ai_studio"][0]["chunkedPrompt"]["chunks"][-1] | {"text": "Dry."}
    on_drive = {"role": "user", "driveImage": {"id": "1"}}
    (found,), [(_, text)] = read(save(tmp_path, ai_studio(on_drive, on_drive, edited)))
    assert outline(found.messages) == [("assistant", "Dry.")]
    assert text.endswith("'driveImage', which names a file that is kept elsewhere (2 times)")


def test_the_chunks_of_a_streamed_response_are_counted_once(tmp_path):
    chunks = [
        {
            "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}],
            "usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": count},
            "responseId": "r1",
        }
        for count, text in enumerate(("It ", "rains."), 1)
    ]
    (reply,) = read_clean(save(tmp_path, chunks)).messages
    assert (reply.text, reply.usage) == (SAY, Usage(input_tokens=5, output_tokens=2))


@pytest.mark.anyio
@pytest.mark.parametrize(("held", "is_same", "added"), [(3, True, 1), (2, False, 4)])
async def test_a_history_that_release_1_0_imported_is_the_same_chat(tmp_path, held, is_same, added):
    stored = [
        Message.user(ASK),
        Message("assistant", [ToolUseBlock("weather", CITY, id="call_imported_1")]),
        Message("user", [ToolResultBlock("call_imported_1", '{"output":"rain"}')]),
    ]
    asks = {"role": "model", "parts": [{"functionCall": SIGNED["functionCall"]}]}
    answers = {"role": "user", "parts": [answer(id=None)]}
    path = save(tmp_path, [CONTENTS[0], asks, answers, {"role": "model", "parts": [{"text": SAY}]}])
    async with StateBus() as bus:
        for message in stored[:held]:
            await bus.session("chat").add_message(message)
        report = await import_file(bus, path)
    assert (report.sessions == ("chat",), report.added) == (is_same, added)
