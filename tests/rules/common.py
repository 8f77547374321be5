"""The rules that several providers share."""

import base64
import json
import re


def require(condition, rule, where=""):
    if not condition:
        raise AssertionError(f"{where}: {rule}" if where else rule)


def strings(data, where, *keys):
    for key in keys:
        require(isinstance(data.get(key), str), f"{key!r} must be a string", where)


def only(data, where, *keys):
    require(not (unknown := data.keys() - set(keys)), f"unknown fields {sorted(unknown)}", where)


def is_json(request):
    try:
        text = json.dumps(request, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise AssertionError(f"the request must be JSON: {error}") from None
    require(json.loads(text) == request, "the request must be JSON data")
    require(not re.search('"statebus": |"type": "file_ref"', text), "a field of statebus is sent")


def check_name(name, where):
    require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"bad tool name {name!r:.80}", where)


def check_arguments(text, where):
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    require(isinstance(parsed, dict), "arguments must be a JSON object", where)


def check_image(media_type, data, limit, where):
    require(0 < len(data) <= limit, "an image is empty or too large", where)
    head = base64.b64decode(data[:24] + "==")
    for kind, start in ("png", b"\x89PNG"), ("jpeg", b"\xff\xd8"), ("gif", b"GIF8"):
        if head.startswith(start):
            require(media_type == f"image/{kind}", f"a {kind} is labelled {media_type}", where)


def check_pdf(data, where):
    require(len(data) <= 32 << 20, "a PDF is too large", where)
    raw = base64.b64decode(data + "==")
    require(raw.lstrip().startswith(b"%PDF"), "a PDF is not one", where)


def check_openai_file(file, where):
    sources = [key for key in ("file_data", "file_id", "file_url") if file.get(key)]
    require(len(sources) == 1, "a file needs one source", where)
    if found := re.fullmatch("data:application/pdf;base64,(.*)", file.get("file_data") or ""):
        require(file.get("filename", "").endswith(".pdf"), "a PDF needs a name in .pdf", where)
        check_pdf(found[1], where)


def check_image_url(url, where):
    if found := re.fullmatch("data:(.*?);base64,(.*)", url, re.DOTALL):
        require(re.fullmatch("image/(jpeg|png|gif|webp)", found[1]), "bad media type", where)
        # A file of 20 MB, as base64.
        check_image(found[1], found[2], ((20 << 20) + 2) // 3 * 4, where)
