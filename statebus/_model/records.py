"""Events as the bytes that a store keeps. docs/format.md describes the layout."""

import sys
import zlib
from datetime import datetime
from typing import Any

from statebus._model.data import BAD_SHAPE
from statebus._model.event import CLASSES, Event, known, own_fields, payload, plugin_event
from statebus._model.json import dump_tagged, load_tagged
from statebus._model.message import USUAL_SOURCE, Message, plain_message
from statebus._model.tags import untag
from statebus._model.values import EMPTY
from statebus.errors import CorruptLogError, InvalidValueError, NewerFormatError
from statebus.events import MessageAdded

MAX_RECORD = 128 * 2**20
_parse_time = datetime.fromisoformat


def seal(data: object, seq: int) -> bytes:
    """Write JSON behind a checksum that also covers its place in the log."""
    body = dump_tagged(data)
    return b"%08x%b" % (zlib.crc32(body, seq & 0xFFFFFFFF), body)


def unseal(record: bytes, seq: int) -> Any:
    body = record[8:]
    if int(record[:8], 16) != zlib.crc32(body, seq & 0xFFFFFFFF):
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


def decode(record: bytes, session_id: str, log_id: str, seq: int) -> Event:
    try:
        name, stamp, *fields = unseal(record, seq)
        at = _parse_time(stamp)
        if name == "message_added" and type(fields[0]) is list:
            id, role, timestamp, text = fields[0]
            message = plain_message(id, sys.intern(role), _parse_time(timestamp), text)  # type: ignore[arg-type]
            return MessageAdded(
                message, fields[1], session_id=session_id, seq=seq, at=at, log_id=log_id
            )
        header: dict[str, Any] = {"session_id": session_id, "seq": seq, "at": at, "log_id": log_id}
        if "." in name:
            return plugin_event(name, untag(fields[0]), header)
        cls = CLASSES[known(name)]
        if len(fields) > len(own_fields(cls)):
            raise NewerFormatError(f"this {name} has unknown fields; upgrade statebus")
        values = [field.load(data) for field, data in zip(own_fields(cls), fields, strict=False)]
        return cls(*values, **header)
    except NewerFormatError as error:
        raise NewerFormatError(f"session {session_id!r}, record {seq}: {error}") from None
    except BAD_SHAPE as error:
        raise damaged(session_id, seq, f"is damaged ({error!s:.200})") from None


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
