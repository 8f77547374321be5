"""What holds for every provider: ids, attachments, windows and bad arguments."""

import json
import subprocess
import sys

import pytest

from statebus import AppState, Message, MessageWindow, OpaqueBlock, TextBlock, ToolUseBlock
from statebus.errors import FormatError, InvalidValueError, WindowTooSmallError
from statebus.formats import anthropic, openai_chat, openai_responses
from tests.formats.support import FORMATS, SAMPLED, histories, valid

every_format = pytest.mark.parametrize("module", FORMATS.values(), ids=FORMATS)
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}


def rounds(*ids):
    """Two parallel calls with each id, answered in reverse."""
    messages = [Message.user("Go")]
    for call_id in ids:
        reply = Message.assistant([ToolUseBlock("f", {"n": n}, id=call_id) for n in "ab"])
        messages += [reply, *(Message.tool_result(c, c.input["n"]) for c in reply.tool_calls[::-1])]
    return messages


@every_format
def test_unfit_ids_are_replaced_and_each_result_keeps_its_call(module):
    messages = module.from_request(valid(module, rounds("a", "a", "functions.f:0", "é" * 999)))
    inputs, answered = {}, []
    for message in messages:
        inputs |= {call.id: call.input["n"] for call in message.tool_calls}
        answered += [inputs[r.tool_use_id] == r.text for r in message.tool_results]
    assert answered == [True] * 8


@every_format
def test_new_ids_stay_the_same_as_the_history_grows(module):
    (short,), (long,) = (module.to_request(rounds(*["a.b"] * n)).values() for n in (2, 3))
    assert long[: len(short)] == short


@every_format
def test_a_pdf_survives_a_trip_through_any_provider(module):
    body = {"messages": [{"role": "user", "content": [{"type": "document", "source": PDF}]}]}
    there = valid(module, anthropic.from_request(body))
    assert anthropic.to_request(module.from_request(there)) == body


@pytest.mark.parametrize("module", [openai_chat, openai_responses])
def test_anthropic_fields_and_blocks_stay_with_anthropic(module):
    notes = {"source": {"type": "text", "media_type": "text/plain", "data": "The notes"}}
    messages = [
        Message.user([OpaqueBlock("document", extra=notes), OpaqueBlock("container_upload")]),
        Message.assistant(
            [
                OpaqueBlock("redacted_thinking", extra={"data": "private"}),
                TextBlock("a", extra={"cache_control": {"type": "private"}}),
            ]
        ),
    ]
    written = json.dumps(valid(module, messages))
    assert "The notes" in written and "container_upload left out" in written
    assert "private" not in written


@pytest.mark.parametrize("module", [anthropic, openai_responses])
def test_chat_fields_and_parts_stay_with_chat(module):
    audio = {"type": "input_audio", "input_audio": {"data": "private"}}
    body = [
        {"role": "user", "name": "private", "content": [audio]},
        {"role": "assistant", "content": "a", "reasoning_content": "private"},
    ]
    written = json.dumps(valid(module, openai_chat.from_request(body)))
    assert "input_audio left out" in written and "private" not in written


@pytest.mark.parametrize("folder", SAMPLED)
def test_windows_of_every_recorded_history_are_valid_for_every_provider(samples, folder):
    checked = 0
    for name, body in histories(samples, folder):
        if name.endswith(".jsonl"):
            continue
        state = AppState("s")
        for message in FORMATS[folder].from_request(body):
            state.add_message(message)
            for limit in (150, 2000, None) if message.role != "system" else ():
                try:
                    window = MessageWindow(max_tokens=limit).select(state, system="Be brief")
                except WindowTooSmallError:
                    continue
                checked += len([valid(module, window) for module in FORMATS.values()])
    assert checked > 100


@every_format
@pytest.mark.parametrize(
    "body", [None, 5, b"[]", {"model": "m"}, {"messages": {}, "input": {}, "contents": 5}]
)
def test_what_is_no_request_is_refused(module, body):
    with pytest.raises(FormatError, match=r"must be a list|the request has no"):
        module.from_request(body)


@every_format
def test_a_field_that_contains_itself_is_refused(module):
    entry = {"role": "user", "content": "Hi"}
    entry["parts"] = [{"text": "Hi", "self": entry}]
    with pytest.raises(FormatError, match=r"\[0\]: nested too deeply"):
        module.from_request([entry])


@every_format
def test_to_request_takes_only_messages(module):
    with pytest.raises(InvalidValueError, match=r"messages\[0\]: .* from_request"):
        module.to_request([{"role": "user", "content": "Hi"}])


def test_no_sdk_is_imported():
    code = (
        "import sys, statebus.integrations.openai_agents\n"
        "from statebus.formats import anthropic, gemini, openai_chat, openai_responses\n"
        "sdks = {'agents', 'anthropic', 'google.genai', 'openai', 'pydantic'}\n"
        "sys.exit(bool(sdks & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
