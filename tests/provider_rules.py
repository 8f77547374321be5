"""Strict checkers for provider requests. They share no code with `statebus.formats`.

Each raises AssertionError with the broken rule. They take the harsher reading wherever a provider's
rules are in doubt, so a request that passes is safe to send.
"""

import json
import re


def _require(condition, rule, where=""):
    if not condition:
        raise AssertionError(f"{where}: {rule}" if where else rule)


def _strings(data, where, *keys):
    for key in keys:
        _require(isinstance(data.get(key), str), f"{key!r} must be a string", where)


def _only(data, where, *keys):
    _require(not (unknown := data.keys() - set(keys)), f"unknown fields {sorted(unknown)}", where)


def _is_json(request):
    try:
        text = json.dumps(request, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise AssertionError(f"the request must be JSON: {error}") from None
    _require(json.loads(text) == request, "the request must be JSON data")


_ANTHROPIC_FIELDS = {
    "text": (["text"], ["citations"]),
    "image": (["source"], []),
    "document": (["source"], ["title", "context", "citations"]),
    "thinking": (["thinking", "signature"], []),
    "redacted_thinking": (["data"], []),
    "tool_use": (["id", "name", "input"], ["caller", "toolset_name"]),
    "tool_result": (["tool_use_id"], ["content", "is_error", "status"]),
}
_OPENAI_TYPES = {
    *("image_url", "input_audio", "file", "refusal", "reasoning", "message", "web_search_call"),
    *("input_text", "output_text", "input_image", "input_file", "function_call"),
}
_THINKING = ("thinking", "redacted_thinking")


def check_anthropic(request):
    _is_json(request)
    if "system" in request:
        for block in _anthropic_blocks(request["system"], "system"):
            _require(block["type"] == "text", "only text is allowed", "system")
    messages = request["messages"]
    _require(0 < len(messages) <= 100_000, "there must be 1 to 100,000 messages")
    _require(messages[0]["role"] == "user", "the first message must use the user role")
    seen, waiting, previous = set(), [], []
    for index, message in enumerate(messages):
        where, role, last = f"messages[{index}]", message["role"], index == len(messages) - 1
        _only(message, where, "role", "content")
        _require(role in ("user", "assistant", "system"), f"unknown role {role!r}", where)
        if not message["content"]:
            _require(last and role == "assistant", "content must not be empty", where)
        blocks = _anthropic_blocks(message["content"] or [], where)
        kinds = [block["type"] for block in blocks]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        _require(role == "user" or not results, "tool_result needs the user role", where)
        _require(set(kinds[: len(results)]) <= {"tool_result"}, "results must come first", where)
        _require(
            sorted(results) == sorted(waiting),
            f"each tool_use needs one tool_result in the next message: {waiting} got {results}",
            where,
        )
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in waiting:
            _require(call_id not in seen, f"call id {call_id!r} must be unique", where)
            seen.add(call_id)
        if role != "assistant":
            _require(not {"tool_use", *_THINKING} & set(kinds), "needs the assistant role", where)
        elif last and kinds[-1:] == ["text"]:
            text = blocks[-1]["text"]
            _require(text == text.rstrip(), "final text cannot end in whitespace", where)
        if role == "system":
            follows = messages[index - 1]["role"] == "user" or previous[-1].endswith("_tool_result")
            precedes = last or messages[index + 1]["role"] == "assistant"
            _require(follows and precedes, "an inline system message is misplaced", where)
        previous = kinds
    _require(not waiting, f"tool_use {waiting} has no tool_result")
    _check_thinking_leads_tool_loop(request)


def _check_thinking_leads_tool_loop(request):
    if request.get("thinking", {}).get("type") != "enabled":
        return
    opening = None
    for message in request["messages"]:
        kinds = [block["type"] for block in _anthropic_blocks(message["content"] or [], "")]
        if message["role"] == "user" and "tool_result" not in kinds:
            opening = None
        elif message["role"] == "assistant" and opening is None:
            opening = kinds[:1]
    if "tool_result" in kinds:
        _require(opening[0] in _THINKING, "an unfinished tool loop must begin with its thinking")


def _anthropic_blocks(content, where):
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    _require(isinstance(blocks, list), "content must be a string or a list", where)
    for block in blocks:
        _strings(block, where, "type")
        kind = block["type"]
        _require(kind not in _OPENAI_TYPES, f"{kind!r} is another provider's block", where)
        if kind in _ANTHROPIC_FIELDS:
            required, optional = _ANTHROPIC_FIELDS[kind]
            _require(block.keys() >= set(required), f"{kind} needs {required}", where)
            cache = [] if kind in _THINKING else ["cache_control"]
            _only(block, where, "type", *required, *optional, *cache)
            _check_anthropic_block(block, where)
    return blocks


def _check_anthropic_block(block, where):
    match block["type"]:
        case "text":
            _require(block["text"].strip(), "text must not be blank", where)
        case "thinking":
            _require(block["signature"], "thinking needs its signature", where)
        case "tool_use":
            _require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), "bad call id", where)
            _require(isinstance(block["input"], dict), "input must be an object", where)
        case "tool_result":
            _require(not block.keys() >= {"status", "is_error"}, "status with is_error", where)
            if not isinstance(content := block.get("content", ""), str):
                inner = {part["type"] for part in _anthropic_blocks(content, where)}
                _require(not inner & {"tool_use", "tool_result", *_THINKING}, "bad result", where)
        case "image":
            source = block["source"]
            needs = {"base64": ["media_type", "data"], "url": ["url"], "file": ["file_id"]}
            _require(source["type"] in needs, "unknown image source", where)
            _strings(source, where, *needs[source["type"]])
            _require(not source.get("url", "").startswith("data:"), "a data URL", where)
            media_type = source.get("media_type", "image/png")
            _require(re.fullmatch("image/(jpeg|png|gif|webp)", media_type), "bad media type", where)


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
    _is_json(request)
    _require(not request.keys() & {"system", "instructions"}, "there is no top-level prompt")
    _require(request["messages"], "there must be a message")
    waiting = []
    for index, message in enumerate(request["messages"]):
        where, role = f"messages[{index}]", message["role"]
        _require(role in _CHAT_ROLES, f"unknown role {role!r}", where)
        _only(message, where, "role", "content", *_CHAT_ROLES[role][1])
        _check_chat_content(message, where)
        if role == "tool":
            call_id = message.get("tool_call_id")
            _require(call_id in waiting, f"tool message {call_id!r} answers no call", where)
            waiting.remove(call_id)
            continue
        _require(not waiting, f"calls {waiting} must be followed by their tool messages", where)
        _require(message.get("tool_calls") != [], "tool_calls must not be empty", where)
        for call in message.get("tool_calls") or []:
            _strings(call, where, "id", "type")
            _require(0 < len(call["id"]) <= 40, "a call id takes 1 to 40 characters", where)
            _require(call["type"] in ("function", "custom"), "unknown type of call", where)
            _only(call, where, "id", "type", call["type"])
            text = "input" if call["type"] == "custom" else "arguments"
            _strings(call[call["type"]], where, "name", text)
            waiting.append(call["id"])
    _require(not waiting, f"calls {waiting} must be followed by their tool messages")


def _check_chat_content(message, where):
    content = message.get("content")
    if content is None:
        instead = any(map(message.get, ("tool_calls", "function_call", "refusal", "audio")))
        _require(instead, "content is required", where)
    elif not isinstance(content, str):
        _require(isinstance(content, list) and content, "content must be text or parts", where)
        for part in content:
            kind = part.get("type")
            _require(kind in _CHAT_ROLES[message["role"]][0], f"no {kind!r} in this role", where)
            _require(part.keys() == {"type", kind}, f"a {kind} part has only {kind!r}", where)
            if kind == "image_url":
                _strings(part[kind], where, "url")
                _only(part[kind], where, "url", "detail")


_RESPONSES_PARTS = {
    "input_text": ["text"],
    "input_image": ["detail", "image_url", "file_id"],
    "input_file": ["file_data", "file_id", "file_url", "filename", "detail"],
    "output_text": ["text", "annotations", "logprobs"],
    "refusal": ["refusal"],
}
_CALL_TEXT = {"function_call": "arguments", "custom_tool_call": "input"}


def check_openai_responses(request):
    """Check a request. It cannot show that a call with an id has lost its reasoning item."""
    _is_json(request)
    _require("system" not in request, "the system prompt goes in instructions")
    _require(isinstance(request.get("instructions", ""), str), "instructions must be a string")
    items = request["input"]
    if isinstance(items, str):
        return
    _require(items, "there must be an item")
    waiting, ids = [], set()
    for index, item in enumerate(items):
        where, kind = f"input[{index}]", item.get("type", "message")
        _require(kind not in _ANTHROPIC_FIELDS, f"{kind!r} is another provider's block", where)
        if item_id := item.get("id"):
            _require(item_id not in ids, f"item id {item_id!r} must be unique", where)
            ids.add(item_id)
        if kind == "message":
            _check_responses_message(item, where)
        elif kind in _CALL_TEXT:
            fields = ("call_id", "name", _CALL_TEXT[kind])
            _strings(item, where, *fields)
            _only(item, where, "type", "id", "status", "namespace", *fields)
            waiting.append((f"{kind}_output", item["call_id"]))
        elif kind.removesuffix("_output") in _CALL_TEXT:
            _only(item, where, "type", "id", "status", "call_id", "output")
            _require((kind, item.get("call_id")) in waiting, "the output answers no call", where)
            waiting.remove((kind, item["call_id"]))
            _check_responses_parts(item.get("output"), "input_", where)
        elif kind == "reasoning":
            _check_reasoning(item, items[index + 1 : index + 2], where)
    _require(not waiting, f"calls {[call_id for _, call_id in waiting]} have no output")


def _check_responses_message(item, where):
    role = item.get("role")
    _require(role in ("user", "assistant", "system", "developer"), f"unknown role {role!r}", where)
    _only(item, where, "type", "role", "content", "id", "status", "phase")
    is_output = role == "assistant" and not isinstance(item.get("content"), str)
    if is_output:
        _strings(item, where, "id", "status")
    allowed = ("output_", "refusal") if is_output else "input_"
    _check_responses_parts(item.get("content"), allowed, where)


def _check_responses_parts(content, allowed, where):
    if isinstance(content, str):
        return
    _require(isinstance(content, list) and content, "content must be text or parts", where)
    for part in content:
        kind = part.get("type")
        _require(kind in _RESPONSES_PARTS and kind.startswith(allowed), f"no {kind!r} here", where)
        _only(part, where, "type", *_RESPONSES_PARTS[kind])
        if kind == "input_image":
            _strings(part, where, "detail")
            _require(part.get("image_url") or part.get("file_id"), "an image needs a source", where)
        elif kind == "output_text":
            _require(isinstance(part.get("annotations"), list), "annotations are required", where)


def _check_reasoning(item, following, where):
    _require(isinstance(item.get("summary"), list), "reasoning needs a summary list", where)
    # Recorded requests show that encrypted reasoning with no id may stand alone.
    _require(item.get("id") or item.get("encrypted_content"), "reasoning needs its id", where)
    if item.get("id"):
        after = following[0] if following else {}
        from_model = after.get("role", "assistant") == "assistant"
        from_model = from_model and not after.get("type", "").endswith("_output")
        _require(after.get("id") and from_model, "reasoning needs the item that followed it", where)
