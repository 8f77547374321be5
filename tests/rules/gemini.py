"""The rules of Gemini."""

import re
from collections import Counter

from tests.rules.common import (
    check_image,
    check_pdf,
    is_json,
    only,
    require,
    strings,
)

_GEMINI_DATA = {
    *("text", "inlineData", "fileData", "functionCall", "functionResponse"),
    *("executableCode", "codeExecutionResult", "toolCall", "toolResponse"),
}


def check_gemini(request):
    """Check the SDK's arguments, or the body that it makes of them."""
    is_json(request)
    require(not request.keys() & {"system", "messages"}, "another provider's request")
    contents = request["contents"]
    require(contents and contents[0]["role"] == "user", "the first content must be the user's")
    waiting, unsigned = [], []
    for index, content in enumerate(contents):
        where, role, parts = f"contents[{index}]", content["role"], content["parts"]
        only(content, where, "role", "parts")
        require(role in ("user", "model"), f"unknown role {role!r}", where)
        require(parts, "parts must not be empty", where)
        for part in parts:
            _check_gemini_part(part, role, where)
        answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
        got = [(answer.get("id"), answer["name"]) for answer in answers]
        in_order = got == waiting or (all(id for id, _ in got) and Counter(got) == Counter(waiting))
        require(in_order, f"each call needs one response, in order: {waiting} got {got}", where)
        calls = [part for part in parts if "functionCall" in part]
        waiting = [(part["functionCall"].get("id"), part["functionCall"]["name"]) for part in calls]
        if calls:
            require(contents[index - 1]["role"] == "user", "calls must follow the user", where)
            unsigned += [] if calls[0].get("thoughtSignature") else [where]
        elif role == "user" and not answers:
            unsigned = []
    require(not waiting, f"calls {waiting} have no response")
    require(not unsigned, "the first call of each step of this turn needs a signature", unsigned)


def _check_gemini_part(part, role, where):
    kinds = part.keys() & _GEMINI_DATA
    require(len(kinds) == 1, f"a part holds one kind of data, not {sorted(part)}", where)
    (kind,) = kinds
    only(part, where, kind, "thought", "thoughtSignature", "videoMetadata", "mediaResolution")
    data = part[kind]
    if kind == "text":
        require(data or part.get("thoughtSignature"), "text must not be empty", where)
    elif kind == "functionCall":
        only(data, where, "id", "name", "args")
        require(role == "model", "a call needs the model role", where)
        require(re.fullmatch(r"[\w.:-]{1,128}", data["name"], re.ASCII), "bad tool name", where)
    elif kind == "functionResponse":
        only(data, where, "id", "name", "response", "parts")
        require(isinstance(data["response"], dict), "response must be an object", where)
    elif kind in ("inlineData", "fileData"):
        strings(data, where, "mimeType", "data" if kind == "inlineData" else "fileUri")
        if kind == "inlineData":
            check_image(data["mimeType"], data["data"], 20 << 20, where)
            only(data, where, "mimeType", "data")
            readable = re.match("(image|audio|video|text)/|application/pdf", data["mimeType"])
            require(readable, "bad media type", where)
            if data["mimeType"] == "application/pdf":
                check_pdf(data["data"], where)
