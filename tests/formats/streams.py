"""Streams as the four APIs send them, and a way to record one."""

import json

import anyio

from statebus import Message, StateBus
from statebus.errors import StateBusError
from statebus.formats import anthropic, gemini, openai_chat, openai_responses


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def block_events(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def anthropic_stream(events, stop_reason="end_turn"):
    usage = {"input_tokens": 5, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "model": "test"}
    delta = {"stop_reason": stop_reason, "stop_sequence": None}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        *events,
        {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]


def anthropic_reply(text, *calls):
    """Signed thinking, the text in two pieces, then each ``(id, name, input)``."""
    events = block_events(
        0,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Hm"},
        {"type": "signature_delta", "signature": "sig"},
    )
    pieces = [{"type": "text_delta", "text": piece} for piece in halves(text)]
    events += block_events(1, {"type": "text", "text": ""}, *pieces)
    for index, (id, name, given) in enumerate(calls, 2):
        pieces = [
            {"type": "input_json_delta", "partial_json": p} for p in halves(json.dumps(given))
        ]
        start = {"type": "tool_use", "id": id, "name": name, "input": {}}
        events += block_events(index, start, *pieces)
    return anthropic_stream(events, "tool_use" if calls else "end_turn")


def chat_stream(deltas, finish_reason="stop"):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "test"}
    usage = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}
    return [
        *(head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas),
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        head | {"choices": [], "usage": usage},
    ]


def chat_reply(text, *calls):
    deltas = [{"role": "assistant"}, *({"content": piece} for piece in halves(text))]
    for index, (id, name, given) in enumerate(calls):
        first, second = halves(json.dumps(given))
        start = {"id": id, "type": "function", "function": {"name": name, "arguments": first}}
        for fragment in (start, {"function": {"arguments": second}}):
            deltas.append({"tool_calls": [{"index": index, **fragment}]})
    return chat_stream(deltas, "tool_calls" if calls else "stop")


def responses_stream(items, status="completed", **fields):
    response = {"id": "resp_1", "object": "response", "model": "test", "output": []}
    events = [{"type": "response.created", "response": response}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item.get("id")}
        empty = {"content": [], "summary": [], "arguments": "", "input": ""}
        added = item | {key: value for key, value in empty.items() if key in item}
        events.append({"type": "response.output_item.added", "item": added, **at})
        for kind, place, text in _texts(item):
            if kind == "output_text":
                part = {"type": kind, "text": "", "annotations": []}
                events.append({"type": "response.content_part.added", "part": part, **at, **place})
            for piece in halves(text):
                delta = {"type": f"response.{kind}.delta", "delta": piece, "logprobs": []}
                events.append(delta | at | place)
        events.append({"type": "response.output_item.done", "item": item, **at})
    usage = {"input_tokens": 5, "output_tokens": 7}
    response = response | {"output": items, "status": status, "usage": usage, **fields}
    events.append({"type": f"response.{status}", "response": response})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def _texts(item):
    for n, part in enumerate(item.get("summary", [])):
        yield "reasoning_summary_text", {"summary_index": n}, part["text"]
    for n, part in enumerate(item.get("content", [])):
        yield part["type"], {"content_index": n}, part.get("text") or part.get("refusal", "")
    if "arguments" in item:
        yield "function_call_arguments", {}, item["arguments"]
    if "input" in item:
        yield "custom_tool_call_input", {}, item["input"]


def responses_items(text, *calls):
    summary = [{"type": "summary_text", "text": piece} for piece in ("Hm", "So")]
    content = [{"type": "output_text", "text": text, "annotations": []}]
    done = {"status": "completed"}
    return [
        {"type": "reasoning", "id": f"rs_{text}", "summary": summary, "encrypted_content": "sig"},
        {"type": "message", "id": f"msg_{text}", "role": "assistant", "content": content, **done},
        *(
            {"type": "function_call", "id": f"fc_{text}{id}", "call_id": id, "name": name, **done}
            | {"arguments": json.dumps(given)}
            for id, name, given in calls
        ),
    ]


def responses_reply(text, *calls):
    return responses_stream(responses_items(text, *calls))


def gemini_stream(parts, finish_reason="STOP"):
    """One chunk for each part. As on Vertex AI, only the last chunk has counts."""

    def chunk(parts, usage, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "test"}

    counts = {"promptTokenCount": 5, "candidatesTokenCount": 7, "totalTokenCount": 12}
    chunks = [chunk([part], {"trafficType": "ON_DEMAND"}) for part in parts]
    return [*chunks, chunk([{"text": ""}], counts, finishReason=finish_reason)]


def gemini_reply(text, *calls):
    parts = [{"text": "Hm", "thought": True}, *({"text": piece} for piece in halves(text))]
    for index, (id, name, given) in enumerate(calls):
        signature = {} if index else {"thoughtSignature": "c2ln"}
        parts.append({"functionCall": {"id": id, "name": name, "args": given}, **signature})
    return gemini_stream(parts)


REPLIES = {
    anthropic: anthropic_reply,
    gemini: gemini_reply,
    openai_chat: chat_reply,
    openai_responses: responses_reply,
}


async def cancelled_at(text, module, stream):
    """Record a stream, cancel its turn once viewers see ``text``, and check that this is kept."""

    async def run():
        async with session.turn() as turn:
            await module.record(turn, stream, id="reply")
        assert turn.cancelled

    async with StateBus() as bus:
        session = bus.session("s")
        with anyio.fail_after(20):
            async with (
                anyio.create_task_group() as tasks,
                session.watch(lambda state: state.draft and state.draft.text) as drafts,
            ):
                tasks.start_soon(run)
                while await anext(drafts) != text:
                    pass
                await session.cancel()
        (message,) = (await session.snapshot()).messages
    assert (message.id, message.text, message.interrupted) == ("reply", text, True)


async def recorded(module, stream):
    """Return what `record` returned or raised, and the state after it."""
    async with StateBus() as bus:
        session = bus.session("s")
        async with session.turn() as turn:
            await turn.add_message(Message.user("Hi"))
            try:
                outcome = await module.record(turn, stream)
            except StateBusError as error:
                outcome = error
        return outcome, await session.snapshot()
