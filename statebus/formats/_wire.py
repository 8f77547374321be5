"""Reading a provider's JSON, and the notes that let it be written back as it came.

A note is a dict under a format's name in the ``extra`` of a block or a message. It holds the shape
of what was read and the fields that statebus does not know. It never holds a second copy of text,
so an edit cannot be undone by it. Every other key of a block's ``extra`` is an Anthropic field.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from statebus import Block, Message, thaw
from statebus.errors import FormatError, InvalidValueError

ANTHROPIC = "anthropic"
CHAT = "openai_chat"
RESPONSES = "openai_responses"
GEMINI = "gemini"
FORMATS = (ANTHROPIC, CHAT, RESPONSES, GEMINI)

Json = dict[str, Any]
Note = Mapping[str, Any]

NO_NOTE: Note = {}
#: What is raised when data does not have the shape that the code reading it expects.
BAD_SHAPE = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
#: The SDKs' helpers add these to their objects, and the APIs refuse them.
_SDK_ONLY = ("parsed", "parsed_arguments", "parsed_output")
_SDK_NESTING = ("content", "tool_calls", "function")


def as_object(value: Any, what: str) -> Mapping[str, Any]:
    """Accept a dict, or an SDK's object, which gives only the fields that were set."""
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if not hasattr(value, "model_dump"):
        raise wrong(what, "an object", value)
    data: Json = value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    _drop_sdk_fields(data)
    return data


def _drop_sdk_fields(data: object) -> None:
    for item in data if isinstance(data, list) else [data]:
        if isinstance(item, dict):
            for name in _SDK_ONLY:
                item.pop(name, None)
            for name in _SDK_NESTING:
                _drop_sdk_fields(item.get(name))


def as_list(value: Any, what: str) -> list[Any]:
    if type(value) is list:
        return value
    is_single = isinstance(value, str | bytes | Mapping) or hasattr(value, "model_dump")
    if is_single or not isinstance(value, Iterable):
        raise wrong(what, "a list", value)
    return list(value)


def string(data: Mapping[str, Any], key: str) -> str:
    value = data.get(key)
    if isinstance(value, str):
        return value
    raise wrong(repr(key), "a string", value) if key in data else FormatError(f"{key!r} is missing")


def wrong(what: str, expected: str, value: object) -> FormatError:
    found = "null" if value is None else type(value).__name__
    return FormatError(f"{what} must be {expected}, not {found}")


def other_fields(data: Mapping[str, Any], known: Collection[str]) -> Json:
    return {key: _plain(value) for key, value in data.items() if key not in known}


def _plain(value: Any) -> Any:
    if value is None or type(value) is str:
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping) or hasattr(value, "model_dump"):
        return other_fields(as_object(value, "a field"), ())
    return value


def split_body(body: object, key: str) -> tuple[Mapping[str, Any], Any]:
    """Return a request's fields and its history, given the request or the history alone."""
    if not isinstance(body, Mapping) and not hasattr(body, "model_dump"):
        return {}, body
    fields = as_object(body, "the request")
    if key not in fields:
        raise FormatError(f"the request has no {key!r}: pass a request body or a list of messages")
    return fields, fields[key]


def read_each(history: object, key: str, read: Callable[[Mapping[str, Any]], None]) -> None:
    """Call ``read`` with each entry of a history. A failure names the entry's index."""
    for index, entry in enumerate(as_list(history, repr(key))):
        try:
            read(as_object(entry, "each entry"))
        except BAD_SHAPE as error:
            raise _located(f"{key}[{index}]", error) from None


@contextmanager
def located(where: str) -> Iterator[None]:
    """Turn any complaint about the shape of data into a `FormatError` that says where."""
    try:
        yield
    except BAD_SHAPE as error:
        raise _located(where, error) from None


def _located(where: str, error: Exception) -> FormatError:
    if isinstance(error, RecursionError):
        return FormatError(f"{where}: nested too deeply, or contains itself")
    if isinstance(error, KeyError):
        return FormatError(f"{where}: {error} is missing")
    return FormatError(f"{where}: {error}")


def checked_messages(messages: Iterable[Message]) -> list[Message]:
    if not isinstance(messages, Iterable):
        raise InvalidValueError(f"expected a list of messages, got {type(messages).__name__}")
    found = list(messages)
    for index, message in enumerate(found):
        if not isinstance(message, Message):
            raise InvalidValueError(
                f"messages[{index}]: expected a Message, got {type(message).__name__}; "
                "from_request() reads a provider's messages"
            )
    return found


def noted(name: str, /, **note: object) -> Json:
    """Return the ``extra`` that holds a note's non-empty entries. Nothing to note gives none."""
    kept = {key: value for key, value in note.items() if value}
    return {name: kept} if kept else {}


def note_of(owner: Block | Message, name: str) -> Note:
    note = owner.extra.get(name)
    return note if isinstance(note, dict) else NO_NOTE


def with_fields(data: Json, note: Note, key: str = "fields") -> Json:
    """Add the unknown fields that a note holds. They replace nothing."""
    fields = note.get(key)
    return data | {k: thaw(v) for k, v in fields.items() if k not in data} if fields else data


def format_of(block: Block) -> str:
    """Name the one format in which an opaque block, a file id or a signature has a meaning."""
    return next((name for name in (CHAT, RESPONSES, GEMINI) if name in block.extra), ANTHROPIC)


def form_of(data: Mapping[str, Any], key: str) -> str | None:
    """Say how content is missing, if it is."""
    return "absent" if key not in data else "null" if data[key] is None else None


def put_content(data: Json, key: str, content: object, form: object) -> Json:
    """Set content. If it is empty and was missing when read, it is missing again."""
    if content or form != "absent":
        data[key] = None if not content and form == "null" else content
    return data
