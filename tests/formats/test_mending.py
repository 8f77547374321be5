"""A bad block stays in the transcript, and something acceptable is sent in its place."""

import base64
import io
import json

import pytest
from PIL import Image

from statebus import AppState, ImageBlock, Message, MessageWindow, StateBus, ToolUseBlock
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.streams import REPLIES, chat_stream, responses_stream
from tests.formats.support import FORMATS, valid

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("module", FORMATS.values(), ids=FORMATS)


async def after_running(module, events, tools):
    async with StateBus() as bus, bus.session("s").turn() as turn:
        await turn.add_message(Message.user("Hi"))
        for call in (await module.record(turn, events)).tool_calls:
            await turn.run_tool(call, tools)
        return (await turn.snapshot()).messages


def calls_in(module, messages):
    return [c for m in module.from_request(valid(module, messages)) for c in m.tool_calls]


@every_format
@pytest.mark.parametrize("name", ["", "fs.read<|channel|>", "read file", "läs", "x" * 200])
async def test_an_illegal_name_is_replaced_and_the_result_says_what_it_was(module, name):
    messages = await after_running(module, REPLIES[module]("Hm", ("a", name, {})), {"f": print})
    assert messages[1].tool_calls[0].name == name
    for target in FORMATS.values():
        assert calls_in(target, messages)[0].name != name
        assert f"no tool called {name!r}" in json.dumps(valid(target, messages), ensure_ascii=False)


async def test_a_name_that_works_on_a_lenient_server_goes_back_to_it_unchanged():
    events = REPLIES[openai_chat]("Hm", ("a", "fs.read", {}), ("b", "fs.raed", {}))
    messages = await after_running(openai_chat, events, {"fs.read": lambda: "ok"})
    sent = openai_chat.to_request(messages)["messages"][1]["tool_calls"]
    assert [call["function"]["name"] for call in sent] == ["fs.read", "fs_raed"]
    assert [call.name for call in calls_in(anthropic, messages)] == ["fs_read", "fs_raed"]


@pytest.mark.parametrize("text", ['{"a": "b', "[1]", '{"a": NaN}', "{}{}", "", " "])
async def test_streamed_arguments_that_are_no_object_are_not_sent_back(text):
    function = {"name": "f", "arguments": text}
    for module, events in [
        (openai_chat, chat_stream([{"tool_calls": [{"id": "a", "function": function}]}])),
        (
            openai_responses,
            responses_stream([{"type": "function_call", "call_id": "a", **function}]),
        ),
    ]:
        messages = await after_running(module, events, lambda: "ok")
        assert messages[1].tool_calls[0].arguments == text
        assert ("could not be read" in messages[2].content[0].text) == bool(text.strip())
        for target in FORMATS.values():
            assert calls_in(target, messages)[0].input == {}


def test_a_window_mends_imported_arguments_and_says_why_the_call_has_no_result():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a'}}
    state = AppState("s")
    state.add_message(openai_chat.from_request([{"role": "assistant", "tool_calls": [call]}])[0])
    *_, reply, result = valid(openai_chat, MessageWindow().select(state))["messages"]
    assert reply["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "cut off or could not be read" in result["content"]


def picture(kind, size=(2, 2), label="image/png", padding=0, **options):
    Image.new("RGBA" if options.pop("alpha", 0) else "RGB", size).save(
        file := io.BytesIO(), kind, **options
    )
    return ImageBlock(data=file.getvalue() + bytes(padding), media_type=label)


def sent_block(module, image):
    return module.from_request(valid(module, [Message.user(["See", image])]))[0].content[1]


@every_format
@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_an_image_goes_under_its_true_media_type(module, kind):
    image = picture(kind, label="image/gif")
    url_safe = base64.urlsafe_b64encode(base64.b64decode(image.data)).decode()
    as_url = ImageBlock(f"data:application/octet-stream;name=a;base64,{image.data}")
    for given in image, as_url, image.replace(data=url_safe):
        sent = sent_block(module, given)
        assert (sent.media_type, sent.data) == (f"image/{kind}", image.data)


@every_format
@pytest.mark.parametrize(
    ("image", "problem"),
    [
        (picture("bmp"), "cannot read image/bmp"),
        (picture("tiff"), "cannot read image/tiff"),
        (ImageBlock(data=b"<!DOCTYPE html>404", media_type="image/png"), "cannot read text"),
        (ImageBlock(data="", media_type="image/png"), "no readable data"),
        (ImageBlock(data="pictures/cat.png", media_type="image/png"), "no readable data"),
        (ImageBlock("data:image/svg+xml,<svg/>"), "no readable data"),
        (picture("png", padding=20 << 20), "MB"),
    ],
)
def test_an_image_that_would_be_refused_becomes_a_mark_in_a_result_too(module, image, problem):
    assert problem in sent_block(module, image).text
    reply = Message.assistant(ToolUseBlock("f", id="a"))
    request = valid(module, [Message.user("Hi"), reply, Message.tool_result("a", image)])
    assert problem in module.from_request(request)[2].content[0].text


@pytest.mark.parametrize(
    ("module", "largest"),
    [
        (anthropic, (5 << 20) // 4 * 3),
        (gemini, (20 << 20) // 4 * 3),
        (openai_chat, 20 << 20),
        (openai_responses, ((20 << 20) - len("data:image/png;base64,")) // 4 * 3),
    ],
)
def test_a_size_limit_counts_what_the_provider_counts(module, largest):
    padding = largest - len(base64.b64decode(picture("png").data))
    assert sent_block(module, picture("png", padding=padding)).type == "image"
    assert "limit of" in sent_block(module, picture("png", padding=padding + 1)).text


@every_format
def test_an_image_that_a_model_made_is_mended_for_gemini_and_is_a_mark_for_the_others(module):
    drawn = [Message.user("Draw"), Message.assistant(picture("jpeg")), Message.user("Again")]
    (sent,) = module.from_request(valid(module, drawn))[1].content
    if module is gemini:
        assert sent.media_type == "image/jpeg"
    else:
        assert sent.text == "[image left out: this model cannot read it]"


@pytest.mark.parametrize(
    ("data", "text"), [("bMOkcw==", "läs"), ("/w==", "left out: this model cannot read it]")]
)
def test_an_inline_text_file_reaches_another_provider_as_its_text(data, text):
    part = {"type": "input_file", "file_data": f"data:text/csv;base64,{data}"}
    given = [
        *gemini.from_request([{"inlineData": {"mimeType": "text/plain", "data": data}}]),
        *openai_responses.from_request([{"role": "user", "content": [part]}]),
    ]
    first, second = valid(anthropic, given)["messages"]
    assert first["content"].endswith(text) and second["content"].endswith(text)


def test_each_provider_has_its_own_limits():
    large, animation = picture("png", padding=4 << 20), picture("gif")
    kinds = {m: [sent_block(m, i).type for i in (large, animation)] for m in FORMATS.values()}
    assert kinds[anthropic] == ["text", "image"] and kinds[gemini] == ["image", "text"]
    assert kinds[openai_chat] == kinds[openai_responses] == ["image", "image"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in ("png", "gif", "webp")],
        ("jpeg", {"progressive": True, "icc_profile": bytes(90_000)}),
        ("webp", {"lossless": True}),
        ("webp", {"alpha": True}),
    ],
)
def test_anthropic_is_sent_no_image_with_too_long_a_side(kind, options):
    assert sent_block(anthropic, picture(kind, (8000, 1), **options)).type == "image"
    for size in (8001, 1), (1, 8001):
        assert "8,000 pixels" in sent_block(anthropic, picture(kind, size, **options)).text


@pytest.mark.parametrize(("count", "kind"), [(20, "image"), (21, "text")])
def test_among_many_images_anthropic_takes_only_smaller_ones(count, kind):
    images = [picture("png", (2001, 1)), *[picture("png")] * (count - 1)]
    first, *others = valid(anthropic, [Message.user(images)])["messages"][0]["content"]
    assert first["type"] == kind and {block["type"] for block in others} == {"image"}
