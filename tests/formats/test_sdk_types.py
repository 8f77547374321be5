"""Every block, item, event and reason in the installed SDKs has been classified.

When a newer SDK makes one of these fail, read what it added, teach the format about it if need be,
and then add it here.
"""

import pytest
from anthropic import types as stable
from anthropic.types import beta
from google.genai import types as google
from openai.types import chat, responses
from openai.types.chat import chat_completion_chunk as chunk
from openai.types.responses.response import IncompleteDetails

from statebus._state.hosted import half_of
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from statebus.formats.anthropic._endings import CUT, VOID
from statebus.formats.gemini._read import OPAQUE_KINDS
from statebus.formats.openai_chat import _record as chat_record
from statebus.formats.openai_responses._links import ID_OPTIONAL, OUTPUTS_WITH_ID
from statebus.formats.openai_responses._record import BUILT_IN_CALLS
from tests.formats.sdk_types import by_type, fields, members, output_only, required
from tests.formats.streams import gemini_stream, recorded


def words(text):
    return set(text.split())


def tags(*annotations):
    return {tag for annotation in annotations for tag in by_type(annotation)}


def side(block):
    half = half_of(block)
    return "alone" if half is None else "result" if half.is_result else "call"


ANTHROPIC_MODELLED = words("text image thinking tool_use tool_result")
ANTHROPIC_OPAQUE = {
    "alone": words("""document search_result redacted_thinking container_upload compaction fallback
        tool_addition tool_removal mcp_tool_listing"""),
    "call": words("server_tool_use mcp_tool_use"),
    "result": words("""web_search_tool_result web_fetch_tool_result advisor_tool_result
        code_execution_tool_result bash_code_execution_tool_result mcp_tool_result
        text_editor_code_execution_tool_result tool_search_tool_result"""),
}


def test_anthropics_blocks():
    found = tags(
        beta.BetaContentBlock,
        beta.BetaContentBlockParam,
        stable.ContentBlock,
        stable.ContentBlockParam,
    )
    assert found == ANTHROPIC_MODELLED.union(*ANTHROPIC_OPAQUE.values())
    for expected, kinds in ANTHROPIC_OPAQUE.items():
        (message,) = anthropic.from_request(
            [{"role": "assistant", "content": [{"type": k} for k in kinds]}]
        )
        assert set(map(side, message.content)) == {expected}


def test_anthropics_events_deltas_and_reasons():
    assert tags(beta.BetaRawMessageStreamEvent, stable.RawMessageStreamEvent) == words(
        """message_start message_delta message_stop
        content_block_start content_block_delta content_block_stop"""
    )
    assert tags(beta.BetaRawContentBlockDelta, stable.RawContentBlockDelta) == words(
        """text_delta thinking_delta input_json_delta
        signature_delta citations_delta compaction_delta"""
    )
    whole = words("end_turn stop_sequence tool_use pause_turn compaction")
    assert {*members(beta.BetaStopReason), *members(stable.StopReason)} == {*whole, *CUT, *VOID}
    assert tags(beta.BetaIterationsUsage) == words(
        "message fallback_message compaction advisor_message"
    )


RESPONSES_MODELLED = words("""message reasoning function_call function_call_output
    custom_tool_call custom_tool_call_output""")
RESPONSES_ALONE = words("""file_search_call web_search_call image_generation_call mcp_call
    code_interpreter_call mcp_list_tools additional_tools configuration_update reasoning_deadline
    current_time_reminder compaction compaction_trigger item_reference""")
#: Each call, and the item that answers it.
RESPONSES_PAIRS = {
    **{
        call: f"{call}_output"
        for call in words("""shell_call local_shell_call apply_patch_call computer_call clock_call
            program video_read_call video_metadata_call""")
    },
    "tool_search_call": "tool_search_output",
    "mcp_approval_request": "mcp_approval_response",
}
ITEMS = by_type(responses.ResponseInputItemParam)


def read_item(kind):
    """Read an item that has "x" in each field of its type that could name another item."""
    names = fields(ITEMS[kind][0]).keys() & {"call_id", "approval_request_id"} or {"id"}
    (message,) = openai_responses.from_request([{"type": kind, **dict.fromkeys(names, "x")}])
    return message.content[0]


def test_responses_items():
    known = {*RESPONSES_MODELLED, *RESPONSES_ALONE, *RESPONSES_PAIRS, *RESPONSES_PAIRS.values()}
    assert tags(responses.ResponseInputItemParam, responses.ResponseOutputItem) == known
    assert {side(read_item(kind)) for kind in RESPONSES_ALONE} == {"alone"}
    for kinds in RESPONSES_PAIRS.items():
        call, answer = map(read_item, kinds)
        assert (side(call), side(answer), half_of(call).id) == (
            "call",
            "result",
            half_of(answer).id,
        )
    assert RESPONSES_PAIRS.keys() - set(BUILT_IN_CALLS) == {"program", "clock_call"}


def test_which_responses_items_need_their_id():
    needing = {kind for kind, classes in ITEMS.items() if "id" in required(classes[0])}
    assert {kind for kind in ITEMS if kind.endswith("_call")} - needing == set(ID_OPTIONAL)
    assert {kind for kind in needing if kind.endswith("_output")} == set(OUTPUTS_WITH_ID)


def test_responses_events_and_reasons():
    read = words("""created completed incomplete failed error output_item.added output_item.done
        output_text.delta refusal.delta reasoning_text.delta reasoning_summary_text.delta
        function_call_arguments.delta custom_tool_call_input.delta""")
    # The finished item holds all that these say.
    repeated = words("""content_part.added content_part.done output_text.done refusal.done
        output_text.annotation.added reasoning_text.done reasoning_summary_text.done
        reasoning_summary_part.added reasoning_summary_part.done function_call_arguments.done
        custom_tool_call_input.done code_interpreter_call_code.delta code_interpreter_call_code.done
        mcp_call_arguments.delta mcp_call_arguments.done shell_call_command.added
        shell_call_command.delta shell_call_command.done shell_call_output_content.delta
        shell_call_output_content.done image_generation_call.partial_image""")
    progress = words("""queued in_progress compaction.compacting code_interpreter_call.in_progress
        code_interpreter_call.interpreting code_interpreter_call.completed
        file_search_call.in_progress file_search_call.searching file_search_call.completed
        web_search_call.in_progress web_search_call.searching web_search_call.completed
        image_generation_call.in_progress image_generation_call.generating
        image_generation_call.completed mcp_call.in_progress mcp_call.completed mcp_call.failed
        mcp_list_tools.in_progress mcp_list_tools.completed mcp_list_tools.failed""")
    # These belong to no item, so a history has no place for them.
    audio = words("audio.delta audio.done audio.transcript.delta audio.transcript.done")
    found = {tag.removeprefix("response.") for tag in tags(responses.ResponseStreamEvent)}
    assert found == read | repeated | progress | audio
    cut = words("max_output_tokens max_messages steered reasoning_deadline_exceeded")
    assert set(members(fields(IncompleteDetails)["reason"])) == cut | {"content_filter"}


def test_chats_roles_parts_deltas_and_reasons():
    roles = [fields(cls)["role"] for cls in members(chat.ChatCompletionMessageParam)]
    assert {role for found in roles for role in members(found)} == words(
        "system developer user assistant tool function"
    )
    assert tags(chat.ChatCompletionContentPartParam) == words("text image_url input_audio file")
    assert tags(chat.ChatCompletionMessageToolCallUnion) == words("function custom")
    assert set(fields(chunk.ChoiceDelta)) == words(
        "role content refusal audio tool_calls function_call"
    )
    reasons = set(members(fields(chunk.Choice)["finish_reason"]))
    assert reasons - {*chat_record.WHOLE, *chat_record.VOID} == {"length"}


def test_geminis_parts():
    modelled = words("text functionCall functionResponse")
    attributes = words("""thought thoughtSignature partMetadata mediaResolution mediaProcessing
        videoMetadata speechMetadata documentMetadata spreadsheetMetadata audioMetadata
        imageMetadata""")
    assert set(fields(google.Part)) == {*modelled, *OPAQUE_KINDS, *attributes}
    assert set(fields(google.FunctionCall)) == words("id name args partialArgs willContinue")
    (message,) = gemini.from_request({"contents": [{kind: {}} for kind in OPAQUE_KINDS]})
    assert list(map(side, message.content)) == ["alone"] * 2 + ["call", "result"] * 2 + ["alone"]
    described = google.Part.model_fields.values()
    kept_back = {field.alias for field in described if "Output only" in field.description}
    sent = gemini.to_request([message])["contents"][0]["parts"]
    assert {key for part in sent for key in part} == set(OPAQUE_KINDS) - kept_back


@pytest.mark.anyio
async def test_geminis_reasons():
    standing = words("STOP MAX_TOKENS CONTINUATION")
    void = words("""SAFETY RECITATION LANGUAGE OTHER BLOCKLIST PROHIBITED_CONTENT SPII IMAGE_SAFETY
        MALFORMED_FUNCTION_CALL IMAGE_PROHIBITED_CONTENT IMAGE_OTHER NO_IMAGE IMAGE_RECITATION
        UNEXPECTED_TOOL_CALL TOO_MANY_TOOL_CALLS MISSING_THOUGHT_SIGNATURE MALFORMED_RESPONSE
        ESCALATION PUP_LIMITED_DISABLED MODEL_ARMOR""")
    assert set(google.FinishReason.__members__) == standing | void | {"FINISH_REASON_UNSPECIFIED"}
    for reason in standing | void:
        events = gemini_stream([{"functionCall": {"name": "f", "args": {}}}], reason)
        assert bool((await recorded(gemini, events))[0].tool_calls) == (reason in standing)


def test_no_output_only_field_goes_back_to_anthropic():
    paths = set(output_only(stable.ContentBlock, stable.ContentBlockParam))
    paths |= set(output_only(beta.BetaContentBlock, beta.BetaContentBlockParam))
    assert {path[:2] for path in paths} == {("text", "citations")}
    citations = [{"type": kind, name: "private"} for *_, kind, name in paths]
    text = {"type": "text", "text": "a", "citations": citations, "parsed_output": "private"}
    request = anthropic.to_request(
        anthropic.from_request([{"role": "assistant", "content": [text]}])
    )
    assert "private" not in str(request) and "page_location" in str(request)


def test_no_output_only_field_goes_back_to_responses():
    paths = set(output_only(responses.ResponseOutputItem, responses.ResponseInputItemParam))
    assert paths
    for kind, *holders, name in paths:
        field = {holders[0]: [{name: "private"}]} if holders else {name: "private"}
        item = {"type": kind, "call_id": "c", "output": "", "status": None} | field
        (sent,) = openai_responses.to_request(openai_responses.from_request([item]))["input"]
        assert "private" not in str(sent) and "status" not in sent


def test_no_output_only_field_goes_back_to_chat():
    paths = set(output_only(chat.ChatCompletionMessage, chat.ChatCompletionAssistantMessageParam))
    audio = {path[1]: "private" for path in paths if path[0] == "audio"}
    entry = {"role": "assistant", "content": "a", "audio": {"id": "a1", **audio}}
    entry |= {path[0]: ["private"] for path in paths if len(path) == 1}
    assert {path[0] for path in paths} == {"audio", "annotations"}
    assert openai_chat.to_request(openai_chat.from_request([entry]))["messages"] == [
        {"role": "assistant", "content": "a", "audio": {"id": "a1"}}
    ]
