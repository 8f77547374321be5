"""The one module that knows which JSON library is in use.

orjson is fast but inexact: it reads integers past 64 bits as floats, and refuses to write them,
lone surrogates or deep nesting. The standard library takes over in those cases.
"""

import json
import re
from typing import Any

import orjson

from statebus.errors import InvalidValueError

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19
_SURROGATE = re.compile("[\ud800-\udfff]")

#: Reads what `dump_tagged` wrote. Tagged data has no large integers, so nothing is lost.
load_tagged = orjson.loads


def dump_tagged(data: object) -> bytes:
    """Write tagged data, in which a bare `datetime` becomes RFC 3339 text.

    The result is over-allocated: copy it before keeping it.
    """
    return orjson.dumps(data, option=orjson.OPT_UTC_Z)


def text_size(text: str) -> int:
    """Return the most bytes that a text takes inside a JSON string."""
    try:
        return len(orjson.dumps(text)) - 2
    except orjson.JSONEncodeError:  # It has a lone surrogate.
        return 6 * len(text)


def dump_json(data: object) -> str:
    """Write JSON data as compact text. Integers stay exact, and what is not JSON is refused."""
    try:
        text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValueError(f"cannot be written as JSON: {error}") from None
    if text.isascii():
        return text
    return _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def load_json(text: str | bytes) -> Any:
    """Read JSON text, or its UTF-8 bytes, keeping integers exact.

    Raises `InvalidValueError`, whose ``__cause__`` is the `json.JSONDecodeError` if there is one.
    """
    raw = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text
    if _LONG_NUMBER not in raw.translate(_DIGITS_AS_ZERO):
        try:
            return orjson.loads(raw)
        except orjson.JSONDecodeError:
            pass
    try:
        decoded = raw.decode("utf-8", "surrogatepass").removeprefix("\ufeff")
        return json.loads(decoded, parse_constant=_refuse_constant)
    except RecursionError:
        raise InvalidValueError("not readable as JSON: nested too deeply") from None
    except ValueError as error:
        raise InvalidValueError(f"not valid JSON: {error}") from error


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
