"""The rules of Anthropic's Messages API."""

import re

from tests.rules.common import (
    check_image,
    check_name,
    check_pdf,
    is_json,
    only,
    require,
    strings,
)

ANTHROPIC_FIELDS = {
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
_OUR_TYPES = ("discarded_call", "message_fields")
_THINKING = ("thinking", "redacted_thinking")


def check_anthropic(request):
    is_json(request)
    if "system" in request:
        for block in _anthropic_blocks(request["system"], "system"):
            require(block["type"] == "text", "only text is allowed", "system")
    messages = request["messages"]
    require(0 < len(messages) <= 100_000, "there must be 1 to 100,000 messages")
    _check_anthropic_system_messages(messages)
    messages = [message for message in messages if message["role"] != "system"]
    _check_server_tools_and_markers(messages)
    seen, waiting, running = set(), [], set()
    for index, message in enumerate(messages):
        where, role, last = f"messages[{index}]", message["role"], index == len(messages) - 1
        only(message, where, "role", "content")
        require(role in ("user", "assistant"), f"unknown role {role!r}", where)
        if not message["content"]:
            require(last and role == "assistant", "content must not be empty", where)
        blocks = _anthropic_blocks(message["content"] or [], where)
        kinds = [block["type"] for block in blocks]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(role == "user" or not results, "tool_result needs the user role", where)
        require(set(kinds[: len(results)]) <= {"tool_result"}, "results must come first", where)
        require(len(set(results)) == len(results), "a call has two results in one message", where)
        first_results = [call_id for call_id in results if call_id not in running]
        running -= set(results)
        running |= {b["tool_use_id"] for b in blocks if b.get("status") == "running"}
        require(
            sorted(first_results) == sorted(waiting),
            f"each tool_use needs one tool_result in the next message: {waiting} got {results}",
            where,
        )
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in waiting:
            require(call_id not in seen, f"call id {call_id!r} must be unique", where)
            seen.add(call_id)
        if role != "assistant":
            require(not {"tool_use", *_THINKING} & set(kinds), "needs the assistant role", where)
        elif last and kinds[-1:] == ["text"]:
            text = blocks[-1]["text"]
            require(text == text.rstrip(), "final text cannot end in whitespace", where)
    require(not waiting, f"tool_use {waiting} has no tool_result")
    _check_thinking_leads_tool_loop(request)


def _check_anthropic_system_messages(messages):
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        kinds = {block["type"] for block in _anthropic_blocks(message.get("content") or [], where)}
        if message["role"] != "system":
            require(not kinds & {"tool_addition", "tool_removal"}, "needs the system role", where)
            continue
        only(message, where, "role", "content", "clear_at", "output_config")
        require(kinds <= {"text", "tool_addition", "tool_removal"}, "bad system content", where)
        require(kinds or message.get("output_config"), "content must not be empty", where)
        before = [other for other in messages[:index] if other["role"] != "system"][-1:]
        after = [other["role"] for other in messages[index:] if other["role"] != "system"][:1]
        ends = [_anthropic_blocks(other["content"], where)[-1]["type"] for other in before]
        follows = before and (before[0]["role"] == "user" or ends[0].endswith("_tool_result"))
        placed = follows and after != ["user"]
        require(placed or not kinds, "an inline system message is misplaced", where)


def _check_server_tools_and_markers(messages):
    calls, running = set(), set()
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        blocks = _anthropic_blocks(message["content"] or [], where)
        kinds = [block["type"] for block in blocks]
        if not index:
            opens = message["role"] == "user" or kinds[:1] == ["compaction"]
            require(opens, "the first message must use the user role")
        if message["role"] == "user" and set(kinds) != {"tool_result"}:
            require(not running, f"server calls {sorted(running)} have no result", where)
        for number, (kind, block) in enumerate(zip(kinds, blocks, strict=True)):
            if kind.endswith("_tool_use"):
                calls.add(block["id"])
                running.add(block["id"])
            elif kind.endswith("_tool_result"):
                require(block["tool_use_id"] in running, "a server result has no call", where)
                running.remove(block["tool_use_id"])
            elif kind == "compaction" and block.get("signature"):
                require(index == number == 0, "a signed compaction must come first", where)
            elif kind == "fallback":
                declined = {"tool_use", *_THINKING} & set(kinds[:number])
                require(not declined, "a block of the model that declined is sent back", where)
            caller = block.get("caller", {}).get("tool_id")
            require(caller is None or caller in calls, "the caller is not in the request", where)


def _check_thinking_leads_tool_loop(request):
    if request.get("thinking", {}).get("type") != "enabled":
        return
    opening = None
    for message in request["messages"]:
        kinds = [block["type"] for block in _anthropic_blocks(message.get("content") or [], "")]
        if message["role"] == "user" and "tool_result" not in kinds:
            opening = None
        elif message["role"] == "assistant" and opening is None:
            opening = kinds[:1]
    if "tool_result" in kinds:
        require(opening[0] in _THINKING, "an unfinished tool loop must begin with its thinking")


def _anthropic_blocks(content, where):
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    require(isinstance(blocks, list), "content must be a string or a list", where)
    for block in blocks:
        strings(block, where, "type")
        kind = block["type"]
        require(kind not in _OPENAI_TYPES, f"{kind!r} is another provider's block", where)
        require(kind not in _OUR_TYPES, f"{kind!r} is no provider's block", where)
        if kind in ANTHROPIC_FIELDS:
            required, optional = ANTHROPIC_FIELDS[kind]
            require(block.keys() >= set(required), f"{kind} needs {required}", where)
            cache = [] if kind in _THINKING else ["cache_control"]
            only(block, where, "type", *required, *optional, *cache)
            _check_anthropic_block(block, where)
    return blocks


def _check_anthropic_block(block, where):
    match block["type"]:
        case "text":
            require(block["text"].strip(), "text must not be blank", where)
            for citation in block.get("citations") or ():
                require("file_id" not in citation, "a citation's file_id is output only", where)
        case "thinking":
            require(block["signature"], "thinking needs its signature", where)
        case "tool_use":
            require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), "bad call id", where)
            check_name(block["name"], where)
            require(isinstance(block["input"], dict), "input must be an object", where)
        case "tool_result":
            require(not block.keys() >= {"status", "is_error"}, "status with is_error", where)
            if not isinstance(content := block.get("content", ""), str):
                inner = {part["type"] for part in _anthropic_blocks(content, where)}
                require(not inner & {"tool_use", "tool_result", *_THINKING}, "bad result", where)
        case "document":
            source = block["source"]
            require(0 < len(block.get("title") or "a") <= 500, "a title is too long", where)
            if media_type := {"base64": "application/pdf", "text": "text/plain"}.get(
                source["type"]
            ):
                only(source, where, "type", "media_type", "data")
                require(source["media_type"] == media_type, "bad media type", where)
                require(source["data"].strip(), "a document must not be empty", where)
            if source["type"] == "base64":
                check_pdf(source["data"], where)
        case "image":
            source = block["source"]
            needs = {"base64": ["media_type", "data"], "url": ["url"], "file": ["file_id"]}
            require(source["type"] in needs, "unknown image source", where)
            strings(source, where, *needs[source["type"]])
            require(not source.get("url", "").startswith("data:"), "a data URL", where)
            media_type = source.get("media_type", "image/png")
            require(re.fullmatch("image/(jpeg|png|gif|webp)", media_type), "bad media type", where)
            if source["type"] == "base64":
                check_image(media_type, source["data"], 5 << 20, where)
