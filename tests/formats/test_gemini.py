"""Gemini requests and streams, and the real SDK against a loopback server."""

import base64
import json

import anyio
import pytest
from google import genai
from google.genai import errors, types

from statebus import ImageBlock, Message, MessageWindow, StateBus, ToolUseBlock, Usage
from statebus.errors import FormatError, InvalidValueError, StreamError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses
from tests.formats.server import CALLS, model_server
from tests.formats.streams import cancelled_at, gemini_stream, recorded
from tests.formats.support import round_trip, valid

pytestmark = pytest.mark.anyio
ASK = {"role": "user", "parts": [{"text": "Hi"}]}
SIGNED = {"thoughtSignature": "c2ln"}
PNG = b"\x89PNG\xfb\xff\xfe"
PICTURE = {"inlineData": {"mimeType": "image/png", "data": base64.b64encode(PNG).decode()}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def model(*parts):
    return {"role": "model", "parts": list(parts)}


def user(*parts):
    return {"role": "user", "parts": list(parts)}


def call(name="f", **fields):
    return {"functionCall": {"name": name, "args": {"snake_key": None}, **fields}}


def answer(response, name="f", **fields):
    return {"functionResponse": {"name": name, "response": response, **fields}}


@pytest.mark.parametrize(
    "contents",
    [
        [ASK, ASK, model({"text": "a"}, {"text": "", **SIGNED})],
        [{"parts": [{"text": "No role"}]}],
        [model({"text": "Welcome"}), ASK],
        [
            user(
                PICTURE | {"mediaResolution": {"level": "LOW"}}, {"fileData": {"fileUri": "gs://a"}}
            )
        ],
        [ASK, model({"text": "Hm", "thought": True}, {"text": "So", "thought": True, **SIGNED})],
        [
            ASK,
            model(call() | SIGNED, call()),
            user(answer({"output": "1"}), answer({"error": "2"})),
        ],
        [ASK, model(call() | SIGNED), user(answer({"n": 2**70, "a_b": None}), {"text": "Go on"})],
        [ASK, model(call(id="a"), call(id="b")), user(answer({}, id="b"), answer({}, id="a")), ASK],
        [ASK, model(call()), {"role": "function", "parts": [answer({"output": [1]})]}, ASK],
        [ASK, model({"functionCall": {"name": "fs.read"}}), user(answer({}, "fs.read")), ASK],
        [ASK, model(call() | SIGNED), user(answer({"output": "See"}, parts=[PICTURE]))],
        [ASK, model({"executableCode": {"code": "1"}}, {"codeExecutionResult": {}}, {"new": 1})],
        [ASK, model({"function_call": {"name": "f", "args": {"aB": 1}}, "thought_signature": "s"})],
    ],
)
def test_a_request_comes_back_as_it_was(contents):
    assert round_trip(gemini, {"contents": contents}) == {"contents": contents}


@pytest.mark.parametrize(
    "fields",
    [
        {"systemInstruction": {"parts": [{"text": "Be brief"}]}},
        {"system_instruction": "Be brief"},
        {"config": {"system_instruction": ["Be brief"]}},
        {"config": types.GenerateContentConfig(system_instruction="Be brief")},
    ],
)
def test_the_system_instruction_is_found_wherever_it_may_stand(fields):
    messages = gemini.from_request({"contents": "Hi", **fields})
    assert [(m.role, m.text) for m in messages] == [("system", "Be brief"), ("user", "Hi")]


def test_the_apps_config_is_copied_with_the_prompt_in_it():
    messages = [Message.system("Be brief"), Message.user("Hi")]
    given = types.GenerateContentConfig(temperature=0)
    config = gemini.to_request(messages, config=given)["config"]
    assert (config.temperature, config.system_instruction) == (0, "Be brief")
    assert given.system_instruction is None
    config = gemini.to_request(messages, config={"seed": 1})["config"]
    assert config == {"seed": 1, "system_instruction": "Be brief"}
    with pytest.raises(InvalidValueError, match="give it in one place"):
        gemini.to_request(messages, config=config)
    with pytest.raises(InvalidValueError, match="config: expected a dict"):
        gemini.to_request(messages, config="hot")


def test_sdk_objects_their_dumps_and_bare_parts_read_like_dicts():
    contents = [user(PICTURE, {"text": "Hi"}), model(call() | SIGNED), user(answer({"n": 1}))]
    objects = [types.Content.model_validate(content) for content in contents]
    assert round_trip(gemini, objects) == {"contents": contents}
    bare = [objects[0].parts[0], "Hi", *objects[1].parts, *objects[2].parts]
    assert round_trip(gemini, bare) == {"contents": contents}
    dumped = round_trip(gemini, [content.model_dump() for content in objects])["contents"]
    assert [types.Content.model_validate(content) for content in dumped] == objects


def test_results_without_ids_find_their_calls_and_go_back_in_the_calls_order():
    calls = [call(args={"n": n}) for n in (1, 2)]
    ask, reply = gemini.from_request([ASK, model(calls[0] | SIGNED), model(calls[1], call("g"))])
    results = [Message.tool_result(c, str(c.input.get("n"))) for c in reply.tool_calls[::-1]]
    assert valid(gemini, [ask, reply, *results])["contents"][2] == user(
        answer({"output": "1"}), answer({"output": "2"}), answer({"output": "None"}, "g")
    )


@pytest.mark.parametrize(("of_call", "of_response"), [({}, {"id": "f-17"}), ({"id": "a"}, {})])
def test_a_response_has_an_id_just_if_its_call_has(of_call, of_response):
    saved = [ASK, model(call(**of_call) | SIGNED), user(answer({"n": 1}, **of_response))]
    contents = valid(gemini, gemini.from_request(saved))["contents"]
    assert contents == [*saved[:2], user(answer({"n": 1}, **of_call))]


def test_only_the_last_turns_unsigned_calls_get_the_stand_in_signature():
    stand_in = "skip_thought_signature_validator"
    step = [model({"text": "So"}, call(), call("g")), user(answer({}), answer({}, "g"))]
    own = [model(call() | SIGNED), user(answer({}))]
    mended = [model({"text": "So"}, call() | {"thoughtSignature": stand_in}, call("g")), step[1]]
    messages = gemini.from_request([ASK, *step, ASK, *step, *own, *step])
    assert valid(gemini, messages)["contents"] == [ASK, *step, ASK, *mended, *own, *mended]
    snake = {"function_call": {"name": "f", "args": {}}}
    saved = [ASK, model(snake), user({"function_response": {"name": "f", "response": {}}})]
    assert round_trip(gemini, saved)["contents"][1] == model(
        snake | {"thought_signature": stand_in}
    )


def test_another_providers_tool_loop_gets_the_stand_in_signature():
    reply = Message.assistant([ToolUseBlock("f", id="a"), ToolUseBlock("g", id="b")])
    messages = [
        Message.assistant("Wait."),
        reply,
        Message.tool_result("b", "No", is_error=True),
        Message.tool_result("a", ["See", ImageBlock(data=PNG, media_type="image/png")]),
        Message.system("Hurry"),
    ]
    unsigned = {"thoughtSignature": "skip_thought_signature_validator"}
    assert valid(gemini, messages)["contents"][1:] == [
        model({"text": "Wait."}, call(args={}) | unsigned, call("g", args={})),
        user(answer({"output": "See"}), answer({"error": "No"}, "g")),
        user({"text": "Result of the call to f:"}, PICTURE),
        user({"text": "<system>Hurry</system>"}),
    ]


@pytest.mark.parametrize("module", [anthropic, openai_chat, openai_responses])
def test_signatures_thoughts_and_hosted_parts_stay_with_gemini(module):
    private = {"thoughtSignature": "private"}
    thought, code = {"text": "private", "thought": True}, {"executableCode": {"code": "private"}}
    reply = model(thought | private, code, {"text": "a"} | private, call() | private)
    written = json.dumps(valid(module, gemini.from_request([ASK, reply, user(answer({"n": 1}))])))
    assert "private" not in written and "snake_key" in written


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (5, "must be an object, not int"),
        ({"role": "assistant", "parts": []}, "the role 'assistant'"),
        ({"role": "user", "content": "Hi"}, "'parts'"),
        (user({"type": "text", "text": 5}), "'text' must be a string"),
        (user(call()), "needs role 'assistant'"),
        (user({"functionResponse": {"response": {}}}), "'name' is missing"),
    ],
)
def test_a_malformed_content_is_named(entry, cause):
    with pytest.raises(FormatError, match=rf"contents\[1\]: .*{cause}"):
        gemini.from_request([ASK, entry])


async def test_streamed_parts_are_joined_and_each_signature_stays_on_its_part():
    thoughts = [{"text": piece, "thought": True} for piece in ("H", "m")]
    texts = [{"text": "He"}, {"text": "llo"}, {"text": "", **SIGNED}, {"text": "!"}]
    events = gemini_stream([*thoughts, *texts, PICTURE | SIGNED, call() | SIGNED, call()])
    events[-1]["candidates"][0]["groundingMetadata"] = {"webSearchQueries": ["q"]}
    events[-1]["candidates"].append({"index": 1, "content": model({"text": "Other"})})
    message, _ = await recorded(gemini, events)
    assert gemini.to_request([message])["contents"] == [
        model(
            {"text": "Hm", "thought": True},
            {"text": "Hello", **SIGNED},
            {"text": "!"},
            PICTURE | SIGNED,
            call() | SIGNED,
            call(),
        )
    ]
    assert len({call.id for call in message.tool_calls}) == 2
    assert message.extra["gemini"]["output"] == {"groundingMetadata": {"webSearchQueries": ["q"]}}


def arguments(*pieces, more=True):
    return {"functionCall": {"partialArgs": list(pieces), "willContinue": more}}


IN_PIECES = [
    {"functionCall": {"name": "f", "willContinue": True}, **SIGNED},
    arguments({"jsonPath": "$.to.city", "stringValue": "Os", "willContinue": True}),
    arguments({"jsonPath": "$.to.city", "stringValue": "lo"}),
    arguments(
        {"jsonPath": "$.legs[0].n", "numberValue": 2},
        {"jsonPath": "$['a b']", "nullValue": "NULL_VALUE"},
    ),
    {"functionCall": {}},
]


async def test_arguments_that_arrive_in_pieces_are_put_together():
    events = [types.GenerateContentResponse.model_validate(e) for e in gemini_stream(IN_PIECES)]
    message, _ = await recorded(gemini, events)
    whole = call(args={"to": {"city": "Oslo"}, "legs": [{"n": 2}], "a b": None}) | SIGNED
    assert json.dumps(gemini.to_request([message])["contents"]) == json.dumps([model(whole)])


async def test_a_call_whose_pieces_never_ended_is_marked_as_cut_off():
    message, _ = await recorded(gemini, gemini_stream(IN_PIECES[:2], "MAX_TOKENS"))
    (cut,) = message.tool_calls
    assert (cut.input, cut.arguments) == ({}, '{"to":{"city":"Os"}}') and cut.input_error


async def test_a_blocked_prompt_gives_an_empty_reply_with_the_reason():
    event = {"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 4}}
    message, state = await recorded(gemini, [event])
    assert (message.stop_reason, len(state.messages), state.usage) == ("SAFETY", 1, Usage(4))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with model_server() as running:
        yield running


@pytest.fixture
async def client(server):
    options = {"base_url": server.url, "api_version": "v1", "retry_options": {"attempts": 1}}
    with genai.Client(api_key="unused", vertexai=False, http_options=options) as sdk:
        async with sdk.aio:
            yield sdk


async def test_the_sdk_carries_a_tool_loop_through_a_dropped_connection(server, client):
    async def step():
        window = MessageWindow().select(await turn.snapshot(), system="Be brief")
        request = gemini.to_request(window, config={"temperature": 0})
        stream = await client.aio.models.generate_content_stream(model="test", **request)
        return await gemini.record(turn, stream)

    async with StateBus() as bus, bus.session("s").turn() as turn:
        await turn.add_message(Message.user("Break"))
        with pytest.raises(StreamError, match="failed with"):
            await step()
        await turn.add_message(Message.user("Again"))
        for tool_call in (await step()).tool_calls:
            await turn.run_tool(tool_call, lambda zone: zone)
        reply = await step()
    assert (reply.text, reply.usage, reply.stop_reason) == ("Answer 3.", Usage(5, 7), "STOP")
    body = server.requests[-1]
    assert body["systemInstruction"]["parts"] == [{"text": "Be brief"}]
    assert body["contents"][-2]["parts"][2]["thoughtSignature"] == "c2ln"


async def test_the_sync_sdk_is_recorded_and_sends_the_stand_in_signature_as_it_is(server, client):
    history = [Message.user("Hi"), Message.assistant(ToolUseBlock("f", id="a"))]
    history += [Message.tool_result("a", "1"), Message.user("More")]
    stream = client.models.generate_content_stream(model="test", **gemini.to_request(history))
    message, _ = await recorded(gemini, stream)
    assert [(call.id, call.name, call.input) for call in message.tool_calls] == CALLS
    assert (message.source.provider, message.source.model) == ("gemini", "test")
    sent = server.requests[0]["contents"][1]["parts"][0]
    assert sent["thoughtSignature"] == "skip_thought_signature_validator"


async def test_a_cancel_hangs_up_on_gemini(server, client):
    stream = await client.aio.models.generate_content_stream(model="test", contents="Stall")
    await cancelled_at("Wait 1.", gemini, stream)
    assert await anyio.to_thread.run_sync(server.client_left.wait, 10)


async def test_the_server_refuses_an_unsigned_call(client):
    contents = [ASK, model(call()), user(answer({}))]
    with pytest.raises(errors.ClientError, match="needs a signature"):
        list(client.models.generate_content_stream(model="test", contents=contents))


def test_uploads_and_lists_of_parts_are_read_as_the_sdk_reads_them():
    file = {"fileUri": "gs://a/b.pdf", "mimeType": "application/pdf"}
    upload = types.File(name="files/b", uri=file["fileUri"], mime_type=file["mimeType"])
    contents = [upload, "Hi", model({"text": "So"}), ["And", upload], file]
    assert round_trip(gemini, contents)["contents"] == [
        user({"fileData": file}, {"text": "Hi"}),
        model({"text": "So"}),
        user({"text": "And"}, {"fileData": file}),
        user({"fileData": file}),
    ]


def test_a_reply_saved_as_many_chunks_is_joined_and_a_bad_chunk_is_named():
    chunks = [model({"text": "a"})] * 10_000
    assert [m.text for m in gemini.from_request([*chunks, ASK])] == ["a" * 10_000, "Hi"]
    with pytest.raises(FormatError, match=r"contents\[1\]: .*needs role 'user'"):
        gemini.from_request([chunks[0], model(answer({})), ASK])
    with pytest.raises(FormatError, match=r"the last of the contents: .*10,?000"):
        gemini.from_request([*chunks, chunks[0]])


async def argument_at(path):
    piece = {"jsonPath": path, "stringValue": "x"}
    events = gemini_stream([{"functionCall": {"name": "f", "partialArgs": [piece]}}])
    return (await recorded(gemini, events))[0]


@pytest.mark.parametrize(
    ("path", "key"),
    [
        (r"$['it\'s']", "it's"),
        (r'$["\u00e9\\"]', "é\\"),
        ("""$['a"].b']""", 'a"].b'),
        ("$['']", ""),
    ],
)
async def test_a_quoted_name_in_a_path_is_unescaped(path, key):
    assert (await argument_at(path)).tool_calls[0].input == {key: "x"}


@pytest.mark.parametrize("path", ["$", "to.city", "$.a[*].b", "$" + "['" * 200_000], ids=len)
async def test_a_path_that_cannot_be_followed_is_refused(path):
    error = await argument_at(path)
    assert isinstance(error, FormatError) and "names no argument" in str(error)


async def test_an_unspecified_block_reason_does_not_finish_the_reply():
    first = gemini_stream([{"text": "Hel"}])[0]
    feedback = {"promptFeedback": {"blockReason": "BLOCKED_REASON_UNSPECIFIED"}}
    error, state = await recorded(gemini, [first | feedback])
    assert isinstance(error, StreamError) and state.messages[-1].interrupted
