"""One made-up conversation, in the shape that each app saves, with the app's own fields around it.

Every value that is the app's own and no provider's has the word PRIVATE in it.
"""

ASK, SAY, CITY = "Weather in Tromsø?", "It rains.", {"city": "Oslo"}
TIME = "2026-03-04T05:06:07Z"


def chatgpt_message(role, content, to="all", name=None, **metadata):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    return {
        "author": {"role": role, "name": name, "metadata": {}},
        "create_time": 1772600767.0,
        "content": content,
        "recipient": to,
        "weight": 1.0,
        "metadata": {"request_id": "PRIVATE", **metadata},
    }


def chatgpt(*messages, id="chat-1"):
    mapping = {"n0": {"message": None, "parent": None}}
    for number, message in enumerate(messages, 1):
        mapping[f"n{number}"] = {"message": message, "parent": f"n{number - 1}"}
    # An export's nodes come in any order.
    mapping = dict(reversed(mapping.items()))
    return {"title": "Rain", "mapping": mapping, "current_node": f"n{len(messages)}", "id": id}


def claude_part(kind, **fields):
    return {"start_timestamp": "PRIVATE", "flags": None, "type": kind, **fields}


def claude_message(uuid, sender, *parts, **more):
    parts = [claude_part("text", text=p, citations=[]) if isinstance(p, str) else p for p in parts]
    fields = {"text": "PRIVATE", "content": parts, "attachments": [], "files": []}
    return {"uuid": uuid, "sender": sender, "created_at": TIME} | fields | more


def claude_ai(*messages, **more):
    return {"uuid": "chat-1", "name": "Rain", "chat_messages": list(messages)} | more


def codex_row(kind, **payload):
    return {"timestamp": TIME, "type": kind, "payload": payload}


def codex_says(role, text):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return codex_row("response_item", type="message", role=role, content=[part])


def claude_code_row(uuid, parent, role, content, **more):
    links = {"uuid": uuid, "parentUuid": parent, "sessionId": "chat-1", "timestamp": TIME}
    message = {"role": role, "content": content}
    return links | {"type": role, "gitBranch": "PRIVATE", "message": message} | more


def gemini_row(id, kind, content, **more):
    return {"id": id, "timestamp": TIME, "type": kind, "content": content} | more


def gemini_answer(id="c1", output="rain"):
    return {"functionResponse": {"id": id, "name": "weather", "response": {"output": output}}}


def gemini_call(id="c1", **more):
    return {"id": id, "name": "weather", "args": CITY, "displayName": "PRIVATE"} | more


def ai_studio(*chunks, **more):
    prompt = {"chunks": list(chunks), "pendingInputs": [{"text": "", "role": "user"}]}
    settings = {"model": "models/gemini", "topK": 64}
    return {"runSettings": settings, "systemInstruction": {}, "chunkedPrompt": prompt} | more


def ui_message(role, *parts, **more):
    done = {"type": "text", "state": "done"}
    parts = [done | {"text": part} if isinstance(part, str) else part for part in parts]
    return {"id": "PRIVATE", "role": role, "parts": parts, "createdAt": TIME} | more


def ui_tool(id="c1", state="output-available", **more):
    given = {"input": CITY, "callProviderMetadata": {"openai": {"itemId": "PRIVATE"}}}
    return {"type": "tool-weather", "toolCallId": id, "state": state} | given | more


STEP = {"type": "step-start"}
GEMINI_HEADER = {"sessionId": "chat-1", "projectHash": "PRIVATE", "startTime": TIME}
CALL_ITEM = {
    "type": "function_call",
    "call_id": "c1",
    "name": "weather",
    "arguments": '{"city":"Oslo"}',
}
OUTPUT_ITEM = {"type": "function_call_output", "call_id": "c1", "output": "rain"}
_FUNCTION = {"name": "weather", "args": CITY}

#: By `Conversation.format`. Each is a list, which reads the same as one JSON text or as lines.
FILES = {
    "chatgpt": [
        chatgpt(
            chatgpt_message("system", "", is_visually_hidden_from_conversation=True),
            chatgpt_message("user", ASK),
            chatgpt_message("assistant", {"content_type": "reasoning_recap", "content": "PRIVATE"}),
            chatgpt_message(
                "assistant", {"content_type": "code", "text": '{"city": "Oslo"}'}, "weather"
            ),
            chatgpt_message(
                "tool", {"content_type": "execution_output", "text": "rain"}, name="weather"
            ),
            chatgpt_message("assistant", SAY, model_slug="gpt"),
        )
    ],
    "claude_ai": [
        claude_ai(
            claude_message("1", "human", ASK),
            claude_message(
                "2",
                "assistant",
                claude_part("tool_use", id=None, name="weather", input=CITY, message="PRIVATE"),
                claude_part(
                    "tool_result",
                    tool_use_id=None,
                    name="weather",
                    content=[{"type": "text", "text": "rain", "uuid": "PRIVATE"}],
                    is_error=False,
                ),
                claude_part("token_budget"),
                claude_part("text", text=SAY, citations=[{"uuid": "PRIVATE", "start_index": 0}]),
            ),
        )
    ],
    "claude_code": [
        {"type": "queue-operation", "sessionId": "chat-1", "content": "PRIVATE"},
        claude_code_row("1", None, "user", ASK),
        claude_code_row(
            "2",
            "1",
            "assistant",
            [{"type": "tool_use", "id": "c1", "name": "weather", "input": CITY}],
        ),
        claude_code_row(
            "3", "2", "user", [{"type": "tool_result", "tool_use_id": "c1", "content": "rain"}]
        ),
        claude_code_row("4", "3", "assistant", "PRIVATE: overloaded", isApiErrorMessage=True),
        claude_code_row("5", "4", "assistant", SAY),
    ],
    "codex": [
        codex_row("session_meta", id="chat-1", cwd="/app", base_instructions={"text": "PRIVATE"}),
        codex_says("user", ASK),
        codex_row("event_msg", type="user_message", message=ASK),
        codex_row("response_item", type="ghost_snapshot", ghost_commit={"id": "PRIVATE"}),
        codex_row("turn_context", model="gpt", approval_policy="PRIVATE"),
        codex_row("event_msg", type="agent_reasoning", text="PRIVATE"),
        codex_row("response_item", **CALL_ITEM, metadata={"turn_id": "PRIVATE"}),
        codex_row("response_item", **OUTPUT_ITEM),
        codex_row("event_msg", type="agent_message", message=SAY),
        codex_says("assistant", SAY),
    ],
    "gemini": [
        {
            "id": "chat-1",
            "contents": [
                {"parts": [{"text": ASK}]},
                {
                    "role": "model",
                    "parts": [{"functionCall": _FUNCTION, "thoughtSignature": "U0lH"}],
                },
                {"role": "user", "parts": [gemini_answer(None) | {"shown": "PRIVATE"}]},
                {"role": "model", "parts": [{"text": SAY}], "createTime": TIME},
            ],
        }
    ],
    "gemini_cli": [
        GEMINI_HEADER,
        gemini_row("1", "user", [{"text": ASK}]),
        {"$set": {"lastUpdated": TIME}},
        gemini_row("2", "info", "PRIVATE"),
        gemini_row("3", "gemini", "", thoughts=[]),
        gemini_row("3", "gemini", "", toolCalls=[gemini_call(result=[gemini_answer()])]),
        gemini_row("4", "user", [gemini_answer()]),
        gemini_row("5", "gemini", SAY, model="gemini-pro"),
    ],
    "ai_studio": [
        ai_studio(
            {"role": "user", "text": ASK, "tokenCount": 5, "branchParent": {"id": "PRIVATE"}},
            {"role": "model", "parts": [{"functionCall": _FUNCTION, "thoughtSignature": "U0lH"}]},
            {"role": "user", **gemini_answer(None)},
            {"role": "model", "errorMessage": "PRIVATE"},
            {
                "role": "model",
                "text": SAY,
                "parts": [{"text": "It "}, {"text": "rains."}],
                "createTime": TIME,
            },
            id="chat-1",
        )
    ],
    "ai_sdk": [
        {
            "id": "chat-1",
            "messages": [
                ui_message("user", ASK),
                ui_message("assistant", STEP, ui_tool(output="rain"), STEP, SAY),
            ],
        }
    ],
}
