"""The demo in the terminal: a line for each event, with replies growing as they are stored."""

from rich.text import Text

from statebus import events
from statebus.cli._output import console, counted, safe
from statebus.plugins import TokenCounter
from statebus.values import dump_json

_MARGIN = " " * 28


class Screen:
    def __init__(self, counter: TokenCounter) -> None:
        self._counter = counter
        self._console = console()
        #: The reply and block whose text the cursor stands at the end of.
        self._streaming: tuple[str, int] | None = None

    def note(self, text: str, style: str = "") -> None:
        self._line(Text(safe(text), style))

    async def show(self, event: events.Event) -> None:
        if isinstance(event, events.ReplyDelta):
            self._stream(event)
        elif (detail := _detail(event)) is not None:
            self._line(_heading(event) + detail)
        if isinstance(event, events.MessageAdded) and event.message.source.kind != "tool":
            totals = await self._counter.totals(event.session_id)
            roles = ", ".join(f"{role} {n:,}" for role, n in totals.by_role.items() if n)
            self.note(f"{_MARGIN}{counted(totals.total, 'token')} in all ({roles})", "dim")

    def _stream(self, event: events.ReplyDelta) -> None:
        if event.kind not in ("text", "thinking"):
            return
        if self._streaming != (event.reply_id, event.index):
            self._line(_heading(event), end="")
            self._streaming = (event.reply_id, event.index)
        text = safe(event.text, lines=True).replace("\n", f"\n{_MARGIN}")
        self._write(Text(text, "dim italic" if event.kind == "thinking" else ""), "")

    def _line(self, text: Text, end: str = "\n") -> None:
        self._write(Text("\n") + text if self._streaming else text, end)
        self._streaming = None

    def _write(self, text: Text, end: str) -> None:
        # Printed by hand, since rich exits the process when the pipe is closed.
        with self._console.capture() as styled:
            self._console.print(text, end=end, soft_wrap=True)
        print(styled.get(), end="", flush=True)


def _heading(event: events.Event) -> Text:
    return Text.assemble((f"{event.seq:>5}  ", "dim"), (f"{event.type:<21}", "cyan"))


def _detail(event: events.Event) -> Text | None:
    """Say what happened, or None where the lines around the event say it."""
    text, style = "", ""
    match event:
        case events.MessageAdded(message=message) if message.source.kind == "tool":
            return None
        case events.MessageAdded(message=message) if message.role == "user":
            text, style = f"user: {message.text}", "bold"
        case events.MessageAdded(message=message):
            text = message.role + (", interrupted" if message.interrupted else "")
        case events.ReplyStarted():
            text, style = "scripted model", "dim"
        case events.ToolStarted(call=call):
            text = f"{call.name} {dump_json(call.input)}"
        case events.ToolStatusChanged(call=call):
            text, style = f"{call.name} is {event.status}", "yellow"
        case events.ToolExecuted(call=call, result=result):
            outcome = (result.error_type or "error") if result.is_error else "success"
            text = f"{call.name}: {outcome} after {event.duration:.1f} s"
            style = "red" if result.is_error else "green"
        case events.TaskChanged(task=task):
            text, style = f"{task.title}: {task.status}", "dim"
        case events.VariableChanged():
            text, style = event.key, "dim"
        case events.MessageQueued():
            text, style = event.mode, "dim"
        case events.TurnEnded() | events.RunEnded():
            text = event.outcome
    return Text(safe(text), style)
