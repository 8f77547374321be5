"""An event as one short line of the log."""

from statebus import Message, Task, ToolUseBlock, events
from statebus.events import Event

_LENGTH = 100
_TELLING = ("message", "summary", "call", "task", "key", "text", "status", "outcome", "child_id")


def outline(event: Event) -> dict[str, object]:
    return {"seq": event.seq, "type": event.type, "gist": _gist(event)[:_LENGTH]}


def _gist(event: Event) -> str:
    if isinstance(event, events.ToolExecuted) and event.result.is_error:
        return f"{event.call.name} {event.result.error_type or 'error'}"
    return " ".join(filter(None, (_words(getattr(event, name, None)) for name in _TELLING)))


def _words(value: object) -> str:
    match value:
        case Message(erased=True):
            return f"{value.role}: (erased)"
        case Message(tool_results=[result, *_]):
            return f"result: {result.text}"
        case Message():
            files = ", ".join(file.name or file.media_type for file in value.attachments)
            return f"{value.role}: {value.text or files}"
        case ToolUseBlock():
            return value.name
        case Task():
            return f"{value.status}: {value.title}"
    return value if isinstance(value, str) else ""
