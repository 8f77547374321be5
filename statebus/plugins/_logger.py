"""One log record for each event."""

import logging
from typing import Any

from statebus import Message, Plugin, Task, ToolResultBlock, ToolUseBlock, Usage, on
from statebus.errors import InvalidValueError
from statebus.events import ContentErased, Event
from statebus.plugins._support import whole_number

#: Fields of core events that hold names and numbers. Any other, even a future one, is content.
_PLAIN = (
    *("turn_id", "reply_id", "message_id", "key", "kind", "index", "iteration", "status"),
    *("outcome", "tokens", "duration", "deleted", "dropped", "pinned", "through"),
    *("mode", "call_key", "child_id", "message_ids"),
)
_DESCRIBED = ("message", "summary", "call", "result", "task", "usage")
_NOT_IN_LINE = ("type", "at", "cursor")


class EventLogger(Plugin):
    """Logs each event as one line, with the same facts as a dict in ``record.event``.

    A record has ids, names and counts. With ``content`` it is the whole of ``event.to_dict()``.
    """

    def __init__(
        self,
        logger: logging.Logger | str = "statebus.events",
        *,
        level: int = logging.INFO,
        content: bool = False,
    ) -> None:
        if not isinstance(logger, str | logging.Logger | logging.LoggerAdapter):
            raise InvalidValueError(f"logger: expected a Logger or its name, got {logger!r:.60}")
        if not isinstance(content, bool):
            raise InvalidValueError(f"content: expected True or False, got {content!r:.60}")
        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        self._level = whole_number(level, "level", 1)
        self._content = content

    @on(Event, ContentErased)
    def _log(self, event: Event) -> None:
        if not self._logger.isEnabledFor(self._level):
            return
        data = event.to_dict() if self._content else _outline(event)
        # repr() escapes line breaks and control characters, so no text can forge a line.
        facts = (f"{_word(k)}={v!r}" for k, v in data.items() if k not in _NOT_IN_LINE)
        line = " ".join([_word(event.type), *facts])
        self._logger.log(self._level, "%s", line, extra={"event": data})


def _word(text: str) -> str:
    return text if text.isascii() and text.replace(".", "_").isidentifier() else repr(text)


def _outline(event: Event) -> dict[str, Any]:
    data: dict[str, Any] = {"type": event.type, "session_id": event.session_id, "seq": event.seq}
    data |= {"at": event.at.isoformat(), "cursor": event.cursor}
    if "." not in event.type:  # Nothing is known of what a plugin's fields hold.
        for name in _DESCRIBED:
            data |= _describe(getattr(event, name, None))
        data |= {name: getattr(event, name, None) for name in _PLAIN if hasattr(event, name)}
    return {name: value for name, value in data.items() if value is not None}


def _describe(value: object) -> dict[str, Any]:
    match value:
        case Message():
            return {"message_id": value.id, "role": value.role} | _describe(value.usage)
        case Usage():
            return {"input_tokens": value.input_tokens, "output_tokens": value.output_tokens}
        case ToolUseBlock():
            return {"tool": value.name, "call_key": value.key}
        case ToolResultBlock():
            return {"is_error": value.is_error, "error_type": value.error_type}
        case Task():
            return {"task_id": value.id}
    return {}
