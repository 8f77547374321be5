"""The rules of OpenAI's Responses API."""

from tests.rules.anthropic import ANTHROPIC_FIELDS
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
    is_json(request)
    require("system" not in request, "the system prompt goes in instructions")
    require(isinstance(request.get("instructions", ""), str), "instructions must be a string")
    items = request["input"]
    if isinstance(items, str):
        return
    require(items, "there must be an item")
    waiting, ids = [], set()
    for index, item in enumerate(items):
        where, kind = f"input[{index}]", item.get("type", "message")
        require(kind not in ANTHROPIC_FIELDS, f"{kind!r} is another provider's block", where)
        if item_id := item.get("id"):
            require(item_id not in ids, f"item id {item_id!r} must be unique", where)
            ids.add(item_id)
        if kind == "message":
            _check_responses_message(item, where)
        elif kind in _CALL_TEXT:
            fields = ("call_id", "name", _CALL_TEXT[kind])
            strings(item, where, *fields)
            only(item, where, "type", "id", "status", "namespace", "caller", *fields)
            check_name(item["name"], where)
            if kind == "function_call":
                check_arguments(item["arguments"], where)
            waiting.append((f"{kind}_output", item["call_id"]))
        elif kind.removesuffix("_output") in _CALL_TEXT:
            only(item, where, "type", "id", "status", "call_id", "output", "caller")
            require((kind, item.get("call_id")) in waiting, "the output answers no call", where)
            waiting.remove((kind, item["call_id"]))
            _check_responses_parts(item.get("output"), "input_", where)
        elif kind == "reasoning":
            _check_reasoning(item, items[index + 1 : index + 2], where)
    require(not waiting, f"calls {[call_id for _, call_id in waiting]} have no output")
    _check_built_in_tools(items)


#: For each built-in call: the type of its output, and whether the call needs its own id.
_BUILT_IN = {
    "shell_call": ("shell_call_output", False),
    "apply_patch_call": ("apply_patch_call_output", False),
    "computer_call": ("computer_call_output", True),
    "program": ("program_output", True),
}


def _check_built_in_tools(items):
    waiting, programs = [], set()
    for index, item in enumerate(items):
        where, kind = f"input[{index}]", item.get("type")
        require("created_by" not in item, "created_by is output only", where)
        caller = (item.get("caller") or {}).get("caller_id")
        require(caller is None or caller in programs, "the caller is not in the request", where)
        if kind in _BUILT_IN:
            output, needs_id = _BUILT_IN[kind]
            require(item.get("id") or not needs_id, f"{kind} needs its id", where)
            waiting.append((output, item["call_id"]))
            programs |= {item["call_id"]} if kind == "program" else set()
        elif kind in dict(_BUILT_IN.values()):
            require((kind, item["call_id"]) in waiting, "the output answers no call", where)
            waiting.remove((kind, item["call_id"]))
        elif item.get("role") == "user" and "Later result" not in str(item):
            unanswered = [call for call in waiting if call[0] == "program_output"]
            later = [(other.get("type"), other.get("call_id")) for other in items[index:]]
            require(all(call in later for call in unanswered), "a program has no output", where)
    unanswered = [call_id for kind, call_id in waiting if kind != "program_output"]
    require(not unanswered, f"calls {unanswered} have no output")


def _check_responses_message(item, where):
    role = item.get("role")
    require(role in ("user", "assistant", "system", "developer"), f"unknown role {role!r}", where)
    only(item, where, "type", "role", "content", "id", "status", "phase")
    is_output = role == "assistant" and not isinstance(item.get("content"), str)
    if is_output:
        strings(item, where, "id", "status")
    allowed = ("output_", "refusal") if is_output else "input_"
    _check_responses_parts(item.get("content"), allowed, where)


def _check_responses_parts(content, allowed, where):
    if isinstance(content, str):
        return
    require(isinstance(content, list) and content, "content must be text or parts", where)
    for part in content:
        kind = part.get("type")
        require(kind in _RESPONSES_PARTS and kind.startswith(allowed), f"no {kind!r} here", where)
        only(part, where, "type", *_RESPONSES_PARTS[kind])
        if kind == "input_image":
            strings(part, where, "detail")
            require(part.get("image_url") or part.get("file_id"), "an image needs a source", where)
            url = part.get("image_url") or ""
            require(len(url) <= 20 << 20, "an image's URL is too long", where)
            check_image_url(url, where)
        elif kind == "input_file":
            check_openai_file(part, where)
        elif kind == "output_text":
            require(isinstance(part.get("annotations"), list), "annotations are required", where)


def _check_reasoning(item, following, where):
    require(isinstance(item.get("summary"), list), "reasoning needs a summary list", where)
    # Recorded requests show that encrypted reasoning with no id may stand alone.
    require(item.get("id") or item.get("encrypted_content"), "reasoning needs its id", where)
    if item.get("id"):
        after = following[0] if following else {}
        from_model = after.get("role", "assistant") == "assistant"
        from_model = from_model and not after.get("type", "").endswith("_output")
        require(after.get("id") and from_model, "reasoning needs the item that followed it", where)
