"""The spans of one turn, timed by its events."""

from datetime import UTC, datetime, timedelta

from opentelemetry.context import Context
from opentelemetry.metrics import Histogram
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from statebus import Message, Source, ToolUseBlock
from statebus.events import (
    Event,
    MessageAdded,
    ReplyDropped,
    ReplyStarted,
    ToolExecuted,
    ToolStarted,
    ToolStatusChanged,
    TurnStarted,
)

_EPOCH = datetime.fromtimestamp(0, UTC)
_OPERATION = "gen_ai.operation.name"


class TurnSpans:
    """An ``invoke_agent`` span, with a ``chat`` for each reply and an ``execute_tool`` a call."""

    def __init__(
        self, tracer: Tracer, durations: Histogram, started: TurnStarted, agent_name: str | None
    ) -> None:
        self.started = started
        self._tracer = tracer
        self._durations = durations
        self._reply: tuple[ReplyStarted, Span] | None = None
        self._tools: dict[str, Span] = {}
        # Handlers run in the bus's tasks, where the current span is no sign of who wrote.
        self._parent = Context()
        attributes = {_OPERATION: "invoke_agent", "statebus.turn.id": started.turn_id}
        attributes |= {"gen_ai.agent.name": agent_name} if agent_name else {}
        self._span = self._start(agent_name, attributes, started.at)
        self._parent = set_span_in_context(self._span, self._parent)

    def add(self, event: Event) -> None:
        match event:
            case ReplyStarted(source=source):
                span = self._start(source.model, model_attributes(source), event.at)
                self._reply = event, span
            case MessageAdded(message=message):
                if self._reply and self._reply[0].reply_id == message.id:
                    self._finish_reply(message, event.at)
            case ReplyDropped():
                self._end_reply(event.at, None)
            case ToolStarted() | ToolStatusChanged(status="submitted"):
                self._start_tool(event.call, event.at)
            case ToolStatusChanged(status="allowed", call=call) if call.key in self._tools:
                # It was cut off and is safe to retry. The next try gets a span of its own.
                _finish(self._tools.pop(call.key), event.at, "interrupted")
            case ToolExecuted(call=call, result=result):
                self._start_tool(call, event.at - timedelta(seconds=event.duration))
                error = (result.error_type or "error") if result.is_error else None
                _finish(self._tools.pop(call.key), event.at, error)

    def end(self, outcome: str, at: datetime, error: str | None) -> None:
        """End every span that is still open. A turn that was asked to stop has not failed."""
        failure = None if outcome in ("completed", "cancelled") else outcome
        self._end_reply(at, failure)
        for span in self._tools.values():
            _finish(span, at, failure)
        self._span.set_attribute("statebus.turn.outcome", outcome)
        # What follows the exception's name may quote the conversation.
        _finish(self._span, at, error.partition(":")[0] if error else failure)

    def _start(self, subject: str | None, attributes: dict[str, str], at: datetime) -> Span:
        operation = attributes[_OPERATION]
        return self._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            self._parent,
            SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes | {"gen_ai.conversation.id": self.started.session_id},
            start_time=_nanoseconds(at),
        )

    def _start_tool(self, call: ToolUseBlock, at: datetime) -> None:
        if call.key not in self._tools:
            names = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
            self._tools[call.key] = self._start(call.name, {_OPERATION: "execute_tool"} | names, at)

    def _finish_reply(self, message: Message, at: datetime) -> None:
        assert self._reply is not None
        started, span = self._reply
        if started.source.model is None and message.source.model:
            # A recorded stream names its model only after the reply has started.
            self._reply = started.replace(source=message.source), span
            span.update_name(f"chat {message.source.model}")
            span.set_attributes(model_attributes(message.source))
        span.set_attributes(_response_attributes(message))
        self._end_reply(at, "interrupted" if message.interrupted else None)

    def _end_reply(self, at: datetime, error: str | None) -> None:
        if self._reply is not None:
            (started, span), self._reply = self._reply, None
            attributes = model_attributes(started.source) | ({"error.type": error} if error else {})
            self._durations.record(max((at - started.at).total_seconds(), 0), attributes)
            _finish(span, at, error)


def model_attributes(source: Source) -> dict[str, str]:
    known = {"gen_ai.provider.name": source.provider, "gen_ai.request.model": source.model}
    return {_OPERATION: "chat"} | {name: value for name, value in known.items() if value}


def _response_attributes(message: Message) -> dict[str, str | int | list[str]]:
    found: dict[str, str | int | list[str]] = {}
    if message.source.model:
        found["gen_ai.response.model"] = message.source.model
    if message.stop_reason:
        found["gen_ai.response.finish_reasons"] = [message.stop_reason]
    if usage := message.usage:
        found["gen_ai.usage.input_tokens"] = usage.input_tokens
        found["gen_ai.usage.output_tokens"] = usage.output_tokens
        found["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read_tokens
        found["gen_ai.usage.cache_write.input_tokens"] = usage.cache_write_tokens
        # The conventions' earlier name for it, which dashboards may still read.
        found["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write_tokens
        found["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens
    return found


def _finish(span: Span, at: datetime, error: str | None) -> None:
    if error is not None:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(_nanoseconds(at))


def _nanoseconds(at: datetime) -> int:
    return (at - _EPOCH) // timedelta(microseconds=1) * 1000
