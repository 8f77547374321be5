"""Events as the bytes that a store keeps. docs/format.md describes the layout."""

import zlib
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from statebus._model.data import BAD_SHAPE, unfrozen
from statebus._model.event import CLASSES, Event, known, own_fields, payload, plugin_event
from statebus._model.json import dump_tagged, load_tagged
from statebus._model.message import USUAL_SOURCE, Message, plain_message
from statebus._model.tags import untag
from statebus._model.values import EMPTY
from statebus.errors import CorruptLogError, InvalidValueError, NewerFormatError
from statebus.events import MessageAdded

MAX_RECORD = 128 * 2**20
_parse_time = datetime.fromisoformat
_UnfrozenMessageAdded = unfrozen(MessageAdded)


def seal(data: object, seq: int) -> bytes:
    """Write JSON behind a checksum that also covers its place in the log."""
    body = dump_tagged(data)
    return b"%08x%b" % (zlib.crc32(body, seq & 0xFFFFFFFF), body)


def unseal(record: bytes, seq: int) -> Any:
    body = record[8:]
    if record[:8] != b"%08x" % zlib.crc32(body, seq & 0xFFFFFFFF):
        raise ValueError("its checksum does not match")
    return load_tagged(body)


def encode(event: Event) -> bytes:
    if type(event) is MessageAdded and _is_plain(event.message):
        message = event.message
        short = [message.id, message.role, message.timestamp, message.text]
        fields: list[Any] = [short, event.tokens]
    elif "." in event.type:
        fields = [payload(event)]
    else:
        fields = list(payload(event).values())
        defaults = own_fields(type(event))
        while fields and getattr(event, (last := defaults[len(fields) - 1]).name) is last.default:
            fields.pop()
    record = seal([event.type, event.at, *fields], event.seq)
    if len(record) > MAX_RECORD:
        raise InvalidValueError(f"{event.type}: over the limit of {MAX_RECORD // 2**20} MiB")
    return record


def decode(records: Iterable[tuple[int, bytes]], session_id: str, log_id: str) -> list[Event]:
    """Read ``(seq, record)`` pairs. Plain messages are most of a log, so they have a short cut."""
    events: list[Event] = []
    seq = 0
    try:
        for seq, record in records:
            data = unseal(record, seq)
            at = _parse_time(data[1])
            if data[0] == "message_added" and len(data) == 4 and type(data[2]) is list:
                id, role, timestamp, text = data[2]
                message = plain_message(id, role, _parse_time(timestamp), text)
                events.append(message_added(message, data[3], (), session_id, seq, at, log_id))
            else:
                header = {"session_id": session_id, "seq": seq, "at": at, "log_id": log_id}
                events.append(_event(data[0], data[2:], header))
    except NewerFormatError as error:
        raise NewerFormatError(f"session {session_id!r}, record {seq}: {error}") from None
    except BAD_SHAPE as error:
        raise damaged(session_id, seq, f"is damaged ({error!s:.200})") from None
    return events


def _event(name: str, fields: list[Any], header: dict[str, Any]) -> Event:
    if "." in name:
        return plugin_event(name, untag(fields[0]), header)
    cls = CLASSES[known(name)]
    if len(fields) > len(own_fields(cls)):
        raise NewerFormatError(f"this {name} has unknown fields; upgrade statebus")
    values = [field.load(data) for field, data in zip(own_fields(cls), fields, strict=False)]
    return cls(*values, **header)


def message_added(
    message: Message,
    tokens: int,
    answers: tuple[str, ...],
    session_id: str,
    seq: int,
    at: datetime,
    log_id: str,
) -> MessageAdded:
    """`MessageAdded(...)`, quickly."""
    event = object.__new__(_UnfrozenMessageAdded)
    event.message = message
    event.tokens = tokens
    event.answers = answers
    event.session_id = session_id
    event.seq = seq
    event.at = at
    event.log_id = log_id
    event.__class__ = MessageAdded
    return event  # type: ignore[no-any-return]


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
