"""The rules of Chat Completions."""

import re

from tests.rules.common import (
    check_arguments,
    check_image_url,
    check_name,
    check_openai_file,
    is_json,
    only,
    require,
    strings,
)

_CHAT_ROLES = {
    "system": (["text"], ["name"]),
    "developer": (["text"], ["name"]),
    "user": (["text", "image_url", "input_audio", "file"], ["name"]),
    "assistant": (
        ["text", "refusal"],
        # Recorded requests carry "annotations", and compatible servers' "reasoning_content".
        "name tool_calls refusal audio function_call annotations reasoning_content".split(),  # noqa: SIM905
    ),
    "tool": (["text"], ["tool_call_id", "name"]),
    "function": ([], ["name"]),
}


def check_openai_chat(request):
    is_json(request)
    require(not request.keys() & {"system", "instructions"}, "there is no top-level prompt")
    require(request["messages"], "there must be a message")
    waiting = []
    for index, message in enumerate(request["messages"]):
        where, role = f"messages[{index}]", message["role"]
        require(role in _CHAT_ROLES, f"unknown role {role!r}", where)
        only(message, where, "role", "content", *_CHAT_ROLES[role][1])
        _check_chat_content(message, where)
        require(not message.get("annotations"), "annotations are output only", where)
        only(message.get("audio") or {}, where, "id")
        if role == "tool":
            call_id = message.get("tool_call_id")
            require(call_id in waiting, f"tool message {call_id!r} answers no call", where)
            waiting.remove(call_id)
            continue
        require(not waiting, f"calls {waiting} must be followed by their tool messages", where)
        require(message.get("tool_calls") != [], "tool_calls must not be empty", where)
        for call in message.get("tool_calls") or []:
            strings(call, where, "id", "type")
            require(0 < len(call["id"]) <= 40, "a call id takes 1 to 40 characters", where)
            require(call["type"] in ("function", "custom"), "unknown type of call", where)
            only(call, where, "id", "type", call["type"])
            text = "input" if call["type"] == "custom" else "arguments"
            strings(call[call["type"]], where, "name", text)
            check_name(call[call["type"]]["name"], where)
            if text == "arguments":
                check_arguments(call["function"][text], where)
            waiting.append(call["id"])
    require(not waiting, f"calls {waiting} must be followed by their tool messages")


def check_mistral(request):
    """Check a Chat Completions request as the strictest of Mistral's servers would."""
    check_openai_chat(request)
    previous, seen = None, set()
    for index, message in enumerate(request["messages"]):
        where, role = f"messages[{index}]", message["role"]
        require(previous != "tool" or role in ("tool", "assistant"), "a role after tool", where)
        require("reasoning_content" not in message, "extra inputs are not permitted", where)
        for call in message.get("tool_calls") or ():
            is_fit = re.fullmatch("[a-zA-Z0-9]{9}", call["id"]) and call["id"] not in seen
            require(is_fit, "a call id is nine letters and digits, used once", where)
            seen.add(call["id"])
        previous = role


def _check_chat_content(message, where):
    content = message.get("content")
    if content is None:
        instead = any(map(message.get, ("tool_calls", "function_call", "refusal", "audio")))
        require(instead, "content is required", where)
    elif not isinstance(content, str):
        require(isinstance(content, list) and content, "content must be text or parts", where)
        for part in content:
            kind = part.get("type")
            require(kind in _CHAT_ROLES[message["role"]][0], f"no {kind!r} in this role", where)
            require(part.keys() == {"type", kind}, f"a {kind} part has only {kind!r}", where)
            if kind == "image_url":
                strings(part[kind], where, "url")
                only(part[kind], where, "url", "detail")
                check_image_url(part[kind]["url"], where)
            elif kind == "file":
                only(part[kind], where, "filename", "file_data", "file_id")
                check_openai_file(part[kind], where)
            elif kind == "input_audio":
                strings(part[kind], where, "data", "format")
                require(part[kind]["format"] in ("wav", "mp3"), "bad audio format", where)
