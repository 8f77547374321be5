"""What windows and provider formats must agree on about an attached file."""

import json
import re
from typing import Literal

Kind = Literal["image", "pdf", "audio", "video", "binary", "text"]

#: The ``extra`` key under which a window leaves instructions for a format. No provider is sent it.
OWN = "statebus"
#: Browsers and `mimetypes` give these to files that are text, such as TypeScript source.
_MAY_BE_TEXT = ("image/svg+xml", "video/mp2t")
_BINARY = re.compile(
    r"font/|application/.*(zip|x-tar|7z|rar|x-xz|zstd|officedocument|opendocument|msword"
    r"|powerpoint|wasm|sqlite|parquet)"
)
_KINDS: dict[str, Kind] = {"image": "image", "audio": "audio", "video": "video"}
_LONGEST_NAME = 120


def essence(media_type: str) -> str:
    """Return a media type without its parameters."""
    return media_type.partition(";")[0].strip().lower()


def kind_of(media_type: str) -> Kind:
    """Any type that is not known to be something else may be text."""
    name = essence(media_type)
    if name == "application/pdf":
        return "pdf"
    if name in _MAY_BE_TEXT:
        return "text"
    return "binary" if _BINARY.match(name) else _KINDS.get(name.partition("/")[0], "text")


def short_name(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 23]}...{name[-20:]}"


def called(name: str | None) -> str:
    """Return what to call a file in a prompt. Its name is quoted, since a user chose it."""
    return f"file {json.dumps(short_name(name), ensure_ascii=False)}" if name else "file"


def left_out(name: str | None, why: str = "there is no room for it") -> str:
    return f"[{called(name)} left out: {why}]"
