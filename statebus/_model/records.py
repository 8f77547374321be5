"""Events as the bytes that a store keeps. docs/internals/format.md describes the layout."""

import functools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any

from statebus._model.data import BAD_SHAPE, dumps_of
from statebus._model.event import CLASSES, Event, own_fields, payload, plugin_event
from statebus._model.json import dump_tagged, load_tagged
from statebus._model.loading import event_loader
from statebus._model.message import USUAL_SOURCE, Message
from statebus._model.tags import untag
from statebus._model.values import EMPTY
from statebus.errors import CorruptLogError, InvalidValueError, NewerFormatError
from statebus.events import MessageAdded, RecordStored

MAX_RECORD = 128 * 2**20
#: The first byte of a body that has raw bytes after its JSON.
_RAW = ord("#")
_parse_time = datetime.fromisoformat


def seal(data: object, seq: int) -> bytes:
    """Write JSON behind a checksum that also covers its place in the log."""
    return _sealed(dump_tagged(data), seq)


def _sealed(body: bytes, seq: int) -> bytes:
    return b"%08x%b" % (zlib.crc32(body, seq & 0xFFFFFFFF), body)


def unseal(record: bytes, seq: int) -> Any:
    return _parsed(_body(record, seq))


def _body(record: bytes, seq: int) -> bytes:
    body = record[8:]
    if record[:8] != b"%08x" % zlib.crc32(body, seq & 0xFFFFFFFF):
        raise ValueError("its checksum does not match")
    return body


def _parsed(body: bytes) -> Any:
    if body[0] != _RAW:
        return load_tagged(body)
    end = body.index(b"\n")
    return [*load_tagged(body[1:end]), body[end + 1 :]]


def encode(event: Event) -> bytes:
    if type(event) is MessageAdded and _is_plain(event.message):
        message = event.message
        short = [message.id, message.role, message.timestamp, message.text]
        body = dump_tagged([event.type, event.at, short, event.tokens])
    elif type(event) is RecordStored:
        header = dump_tagged([event.type, event.at, event.key, event.about])
        assert event.value is not None
        body = b"%c%b\n%b" % (_RAW, header, event.value)
    elif "." in event.type:
        body = dump_tagged([event.type, event.at, payload(event)])
    else:
        body = dump_tagged(_lister(event.type)(event))
    if len(body) + 8 > MAX_RECORD:
        raise InvalidValueError(f"{event.type}: over the limit of {MAX_RECORD // 2**20} MiB")
    return _sealed(body, event.seq)


@functools.cache
def _lister(name: str) -> Callable[[Event], list[Any]]:
    """Return a function that lists an event's type, time and fields, less defaults at the end."""
    fields, dumps = own_fields(CLASSES[name]), dumps_of(CLASSES[name])
    values_of = operator.attrgetter("type", "at", *[field.name for field in fields])
    defaults = [None, None, *[field.default for field in fields]]
    dumped = [(n, dumps[field.name]) for n, field in enumerate(fields, 2) if field.name in dumps]

    def listed(event: Event) -> list[Any]:
        data = list(values_of(event))
        while data[-1] is defaults[len(data) - 1]:
            data.pop()
        for place, dump in dumped:
            if place < len(data):
                data[place] = dump(data[place])
        return data

    return listed


def decode(records: Iterable[tuple[int, bytes]], session_id: str, log_id: str) -> list[Event]:
    """Read ``(seq, record)`` pairs."""
    return decode_bodies(bodies(records, session_id), session_id, log_id)


def bodies(records: Iterable[tuple[int, bytes]], session_id: str) -> Iterator[tuple[int, bytes]]:
    """Test each record's checksum, and give what follows it."""
    for seq, record in records:
        try:
            yield seq, _body(record, seq)
        except BAD_SHAPE as error:
            raise damaged(session_id, seq, f"is damaged ({error!s:.200})") from None


def decode_bodies(bodies: Iterable[tuple[int, bytes]], session_id: str, log_id: str) -> list[Event]:
    events: list[Event] = []
    seq = 0
    try:
        for seq, body in bodies:
            name, time, *fields = _parsed(body)
            at = _parse_time(time)
            if "." in name:
                header = {"session_id": session_id, "seq": seq, "at": at, "log_id": log_id}
                events.append(plugin_event(name, untag(fields[0]), header))
                continue
            try:
                if body[0] == _RAW:
                    fields.insert(1, fields.pop())  # The value is stored last.
                events.append(event_loader(name)(session_id, seq, at, log_id, *fields))
            except TypeError:
                if len(fields) <= len(own_fields(CLASSES[name])):
                    raise
                raise NewerFormatError(
                    f"this {name} has unknown fields; upgrade statebus"
                ) from None
    except NewerFormatError as error:
        raise NewerFormatError(f"session {session_id!r}, record {seq}: {error}") from None
    except BAD_SHAPE as error:
        raise damaged(session_id, seq, f"is damaged ({error!s:.200})") from None
    return events


def opening_of(kind: type[Event]) -> bytes:
    """Return the first bytes of the body of each record of this type."""
    return dump_tagged([kind.type])[:-1] + b","


def damaged(session_id: str, seq: int, problem: str) -> CorruptLogError:
    return CorruptLogError(
        f"session {session_id!r}: record {seq} {problem}; "
        "`statebus check` can save what is readable",
        session_id,
        seq,
    )


def _is_plain(message: Message) -> bool:
    content = message.content
    return (
        len(content) == 1
        and content[0].type == "text"
        and content[0].extra is EMPTY
        and (message.source is (usual := USUAL_SOURCE[message.role]) or message.source == usual)
        and message.metadata is EMPTY
        and message.extra is EMPTY
        and message.usage is None
        and message.stop_reason is None
        and not message.interrupted
    )
