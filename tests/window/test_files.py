"""Files in a window: the budget in bytes, and their share of the tokens."""

import base64
import json
import random

import pytest

from statebus import (
    AppState,
    ImageBlock,
    Message,
    MessageWindow,
    StateBus,
    ToolUseBlock,
    estimate_tokens,
)
from statebus.errors import InvalidValueError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.attachments import PDF, PNG, stored
from tests.formats.support import FORMATS, valid
from tests.window.checker import check, check_requests

pytestmark = pytest.mark.anyio


def state_of(*messages):
    state = AppState("s")
    for message in messages:
        state.add_message(message)
    return state


def asked(*contents):
    """A conversation in which the user sends each of these in turn."""
    pairs = [(Message.user(content), Message.assistant("Noted")) for content in contents]
    return state_of(*[message for pair in pairs for message in pair][:-1])


def names(window):
    return [file.name for message in window for file in message.attachments]


def test_the_newest_files_are_sent_and_older_ones_are_marks():
    state = asked(*[stored(5_000_000, name=f"{n}.pdf") for n in range(5)])
    window = MessageWindow().select(state)
    assert names(window) == ["3.pdf", "4.pdf"] and len(window) == 9
    assert window[0].text == '[file "0.pdf" left out: there is no room for it]'
    assert len(names(MessageWindow(max_tokens=None, max_bytes=None).select(state))) == 5


def test_of_a_latest_message_that_is_over_alone_the_last_files_that_fit_are_sent():
    files = [stored(size, name=name) for name, size in [("a", 60), ("b", 60), ("c", 101)]]
    window = MessageWindow(max_bytes=100).select(asked(stored(40, name="old"), files))
    assert names(window) == ["old", "b"]
    assert '"a" left out' in window[-1].text and '"c" left out' in window[-1].text


def test_a_pinned_file_comes_before_newer_ones_but_the_latest():
    state = asked(*[stored(50, name=name) for name in "abc"])
    state.pin_message(state.messages[0].id)
    assert names(MessageWindow(max_bytes=100).select(state)) == ["a", "c"]


def inline_files(data):
    text = base64.b64encode(data).decode()
    named = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{text}"}
    source = {"type": "base64", "media_type": "application/pdf", "data": text}
    for module, part in [
        (anthropic, {"type": "document", "source": source}),
        (openai_chat, {"type": "file", "file": named}),
        (openai_chat, {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}}),
        (openai_responses, {"type": "input_file", **named}),
    ]:
        yield module.from_request([{"role": "user", "content": [part]}])[0].content[0]
    blob = {"mimeType": "application/pdf", "data": text}
    yield gemini.from_request([{"inlineData": blob}])[0].content[0]
    yield ImageBlock(data=data, media_type="image/png")
    yield ImageBlock(f"data:image/png;base64,{text}")


@pytest.mark.parametrize("block", list(inline_files(bytes(100))))
def test_inline_files_count_by_their_decoded_size(block):
    state = asked(block, block)
    assert MessageWindow(max_bytes=200).select(state) == list(state.messages)
    first, _, last = MessageWindow(max_bytes=199).select(state)
    assert "left out" in first.text and last.content == (block,)


def test_only_a_given_budget_counts_inline_images():
    state = asked(ImageBlock(data=bytes(15_000_000), media_type="image/png"))
    assert MessageWindow().select(state) == list(state.messages)
    assert "left out" in MessageWindow(max_bytes=14_000_000).select(state)[-1].text


def test_five_large_pdfs_make_a_request_that_every_provider_takes():
    document = next(inline_files(PDF + bytes(4_600_000)))
    window = MessageWindow(max_tokens=8000).select(asked(*[document] * 5))
    for module in FORMATS.values():
        assert 18_000_000 < len(json.dumps(module.to_request(window))) < 20_000_000


def test_a_screenshot_of_a_providers_own_tool_goes_with_its_message():
    screenshot = {"type": "computer_screenshot", "image_url": "data:image/png;base64," + "A" * 400}
    items = [{"role": "user", "content": "Click"}]
    for id in "abc":
        items.append({"type": "computer_call", "id": f"cu_{id}", "call_id": id})
        items.append({"type": "computer_call_output", "call_id": id, "output": screenshot})
    window = MessageWindow(max_bytes=600).select(state_of(*openai_responses.from_request(items)))
    sent = valid(openai_responses, window)["input"]
    assert [item.get("call_id") for item in sent] == [None, "b", "b", "c", "c"]


def test_max_images_covers_attached_images():
    state = asked(*[stored(5, "image/png", name) for name in "abc"], stored(5, name="d"))
    assert names(MessageWindow(max_images=1).select(state)) == ["c", "d"]


def test_a_bad_budget_is_refused():
    with pytest.raises(InvalidValueError, match="max_bytes"):
        MessageWindow(max_bytes=-1)


def test_a_file_that_cannot_be_cut_is_a_mark_and_keeps_the_conversation():
    window = MessageWindow(max_tokens=8000).select(asked("Hello", ["Read", stored(5_000_000)]))
    assert [message.text[:14] for message in window] == ["Hello", "Noted", 'Read[file "a" ']


@pytest.mark.parametrize("name", ["a.log", "a.csv", "a.txt"])
@pytest.mark.parametrize("place", ["user", "result", "pinned"])
async def test_a_long_text_file_loses_its_middle_in_this_window_and_later_ones(name, place):
    rng = random.Random(0)
    rows = "".join(f"{n},item {rng.randint(0, 999)},in stock\n" for n in range(9000))
    async with StateBus() as bus:
        session = bus.session("s")
        file = await session.attach(f"START\n{rows}END".encode(), name=name)
        await session.add_message(Message.user("Hello"))
        if place == "result":
            await session.add_message(Message.assistant(ToolUseBlock("f", id="c")))
        holder = Message.tool_result("c", file) if place == "result" else Message.user(file)
        await session.add_message(holder)
        await session.pin_message(holder.id, place == "pinned")
        for _ in range(2):
            window = MessageWindow(max_tokens=4000).select(await session.snapshot())
            check(window, max_tokens=4000)
            check_requests(window := await session.load_attachments(window))
            sent = openai_chat.from_request(openai_chat.to_request(window))
            assert 500 < sum(map(estimate_tokens, sent)) < 4000 and sent[0].text == "Hello"
            text = str([message.to_dict() for message in sent])
            assert "START" in text and "bytes left out" in text and "END" in text
            await session.add_message(Message.assistant("Noted"))
            await session.add_message(Message.user("And?"))


def test_of_two_files_that_each_need_most_of_the_tokens_one_is_sent():
    state = asked([stored(1_000_000, name=name) for name in "ab"])
    assert names(MessageWindow(max_tokens=8000).select(state)) == ["b"]


def test_a_file_over_the_bytes_takes_no_tokens_from_another():
    state = asked([stored(10_000_000, name="a"), stored(15_000_000, name="b")])
    assert names(MessageWindow().select(state)) == ["a"]


async def test_steps_give_windows_that_can_be_sent_with_a_tools_file():
    async with StateBus() as bus, bus.session("s").turn() as turn:
        file = await turn.attach(PDF, name="a.pdf")
        await turn.add_message(Message.user("Fetch it"))
        replies = [Message.assistant("Done"), Message.assistant(ToolUseBlock("fetch"))]
        async for window in turn.steps({"fetch": lambda: file}):
            check_requests(window)
            await turn.add_message(replies.pop())
    assert base64.b64encode(PDF).decode() in str(anthropic.to_request(window))


def test_a_text_file_that_fits_is_sent_whole():
    state = asked(stored(7000, "text/plain"))
    assert MessageWindow(max_tokens=4000).select(state) == list(state.messages)


async def test_a_summariser_gets_marks_and_portions_within_the_bytes():
    portions = []
    async with StateBus() as bus:
        session = bus.session("s")
        await session.add_message(Message.user(await session.attach(PDF, name="a.pdf")))
        for _ in range(2):
            image = ImageBlock(data=PNG + bytes(7_100_000), media_type="image/png")
            await session.add_message(Message.user(image))
        await session.compact(lambda window: portions.append(window) or "Summary", keep=0)
    assert [[m.content[0].type for m in window] for window in portions] == [["text", "image"]] * 2
    assert '"a.pdf" left out' in portions[0][0].text
    valid(anthropic, portions[0])
