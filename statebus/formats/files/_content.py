"""What every reader does with a message's content, so that only providers' fields are left in it.

Nothing is thrown away. The fields of a part that were not read, and a part that cannot be read,
go to the message's metadata under `PART_FIELDS`, where no request will find them.
"""

import itertools
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, datetime
from typing import Any

from statebus import Usage
from statebus.errors import FormatError, InvalidValueError
from statebus.formats._wire import ANTHROPIC, Json, as_object
from statebus.formats.files._types import Entry, Node, take

PART_FIELDS = "part_fields"
_TIMES = ("timestamp", "created_at", "createdAt", "create_time", "createTime", "created")
_MILLISECONDS_FROM = 1e11
#: The fields that the providers' SDKs give each type of part and item. Others are kept whole.
PROVIDER_FIELDS = {
    kind: frozenset(("type", *fields.split()))
    for kind, fields in {
        "text": "text citations cache_control prompt_cache_breakpoint",
        "thinking": "thinking signature",
        "redacted_thinking": "data",
        "image": "source cache_control transformations",
        "document": "source title context citations cache_control",
        "tool_use": "id name input caller toolset_name cache_control",
        "tool_result": "tool_use_id content is_error status toolset_name cache_control",
        "image_url": "image_url cache_control prompt_cache_breakpoint",
        "input_text": "text prompt_cache_breakpoint",
        "input_image": "image_url file_id detail prompt_cache_breakpoint",
        "output_text": "text annotations logprobs",
        "reasoning": "id status summary content encrypted_content",
        "function_call": "id status call_id name namespace arguments async caller",
        "function_call_output": "id status call_id name namespace output caller",
        "custom_tool_call": "id status call_id name namespace input async caller",
        "custom_tool_call_output": "id status call_id output caller",
        "web_search_call": "id status action results",
    }.items()
}


def text_part(text: object) -> Json:
    return {"type": "text", "text": text}


def thinking_part(text: object, signature: object = None) -> Json:
    """Only a signature of Anthropic's belongs here."""
    return {"type": "thinking", "thinking": text} | ({"signature": signature} if signature else {})


def read_parts(
    parts: Iterable[Any],
    read: Callable[[Json], list[Json]],
    read_keys: Collection[str],
    node: Node,
    rest: Json,
) -> list[Json]:
    """Return the blocks that ``read`` makes of each part. It takes ``read_keys`` from them.

    If it raises `FormatError`, the part is skipped and reported. ``rest`` is the message's fields.
    """
    blocks: list[Json] = []
    for given in parts:
        try:
            part: Any = text_part(given) if type(given) is str else as_object(given, "a part")
            made = read(part)
        except FormatError as error:
            node.report(f"skipped 1 of the message's parts: {error}")
            set_aside({"part": given}, rest)
            continue
        blocks += made
        if not made or made[0] is not part:
            set_aside({key: item for key, item in part.items() if key not in read_keys}, rest)
    return blocks


def provider_fields(part: Json, rest: Json) -> Json:
    """Return a provider's part or item without the fields that an app has added."""
    kind = part.get("type")
    known = PROVIDER_FIELDS.get(kind) if type(kind) is str else None
    if known is None:
        return part
    if not part.keys() <= known:
        set_aside({key: item for key, item in part.items() if key not in known}, rest)
        part = {key: item for key, item in part.items() if key in known}
    key = "content" if kind == "tool_result" else "output"
    return part | {key: each_fitted(part[key], rest)} if type(part.get(key)) is list else part


def each_fitted(content: Any, rest: Json) -> Any:
    if type(content) is not list:
        return content
    return [provider_fields(part, rest) if type(part) is dict else part for part in content]


def set_aside(fields: Json, rest: Json) -> None:
    if kept := filled(fields):
        if type(rest.get(PART_FIELDS)) is not list:
            rest[PART_FIELDS] = []
        rest[PART_FIELDS].append(kept)


def merge_metadata(kept: Json, later: Json) -> None:
    """Add the fields of a message that was joined to another. Those that clash are set aside."""
    later = filled(later)
    parts = later.pop(PART_FIELDS) if type(later.get(PART_FIELDS)) is list else []
    clashes = {key: item for key, item in later.items() if kept.setdefault(key, item) != item}
    for fields in clashes, *parts:
        set_aside(fields if type(fields) is dict else {"part": fields}, kept)


def filled(fields: Json) -> Json:
    return {key: item for key, item in fields.items() if item or isinstance(item, int | float)}


def said(node: Node, role: str, blocks: list[Json], rest: Json, **options: object) -> list[Entry]:
    """Return the entries for Anthropic blocks. ``rest`` is the message's other fields."""
    options = message_options(rest, node) | options
    is_text = len(blocks) == 1 and blocks[0]["type"] == "text"
    wire = {"role": role, "content": blocks[0]["text"] if is_text else blocks}
    return split_results(Entry(wire, ANTHROPIC, node, options)) if blocks else []


def split_results(entry: Entry) -> list[Entry]:
    """Apps keep a whole run of calls and results in one reply. A session has a message for each."""
    wire, content = entry.wire, entry.wire.get("content")
    if wire.get("role") != "assistant" or type(content) is not list:
        return [entry]
    if not any(map(_is_result, content)):
        return [entry]
    entries: list[Entry] = []
    time = {key: item for key, item in entry.options.items() if key == "timestamp"}
    for are_results, run in itertools.groupby(content, _is_result):
        piece = {"role": "user" if are_results else "assistant", "content": list(run)}
        entries.append(Entry(piece, entry.format, entry.node, time))
    return [entry._replace(wire=wire | entries[0].wire), *entries[1:]]


def _is_result(block: Json) -> bool:
    return block.get("type") == "tool_result"


def message_options(rest: Json, node: Node) -> Json:
    """Read the time and the usage from a message's other fields. The rest is its metadata."""
    options = take_time(rest, node) | take_usage(rest)
    return options | ({"metadata": metadata} if (metadata := filled(rest)) else {})


def take_usage(rest: Json) -> Json:
    for key in ("usage", "usage_metadata", "usageMetadata", "models_usage"):
        if rest.get(key):
            try:
                usage = Usage.from_provider(rest[key])
            except InvalidValueError:
                continue
            del rest[key]
            return {"usage": usage}
    return {}


def take_time(rest: Json, node: Node) -> Json:
    given = take(rest, _TIMES)
    if given in (None, ""):
        return {}
    try:
        return {"timestamp": _moment(given)}
    except (ArithmeticError, OSError, TypeError, ValueError):
        node.report(
            f"the time {given!r:.40} is not ISO 8601 or Unix time; the import's is used", "time"
        )
        return {}


def _moment(given: Any) -> datetime:
    if isinstance(given, str) and not (len(given) > 8 and given.replace(".", "", 1).isdigit()):
        moment = datetime.fromisoformat(given.strip().upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    seconds = float(given)
    return datetime.fromtimestamp(seconds / 1000 if seconds > _MILLISECONDS_FROM else seconds, UTC)
