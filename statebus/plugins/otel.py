"""Spans and metrics, named by OpenTelemetry's GenAI conventions. Needs the ``otel`` extra."""

from contextlib import suppress
from datetime import UTC, datetime

from statebus import Plugin, Source, Usage, on
from statebus.errors import SessionDeleted, SetupError
from statebus.events import (
    Event,
    SessionRemoved,
    StateReset,
    TurnEnded,
    TurnStarted,
)

try:
    from opentelemetry import metrics, trace

    from statebus.plugins._spans import TurnSpans, model_attributes
except ImportError as error:
    raise SetupError(
        "the OpenTelemetry plugin needs opentelemetry-api; install statebus with its `otel` extra"
    ) from error

__all__ = ["OpenTelemetry"]


class OpenTelemetry(Plugin):
    """Traces each turn of this bus with its replies and tools, and counts reported tokens.

    No content is recorded. The providers default to the global ones.
    """

    def __init__(
        self,
        *,
        agent_name: str | None = None,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._agent_name = agent_name
        self._tracer = trace.get_tracer("statebus", tracer_provider=tracer_provider)
        meter = metrics.get_meter("statebus", meter_provider=meter_provider)
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Input and output tokens that providers reported.",
            explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
        )
        self._durations = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "How long replies took.",
            explicit_bucket_boundaries_advisory=[0.01 * 2**power for power in range(14)],
        )
        self._turns: dict[str, TurnSpans] = {}

    async def stop(self) -> None:
        for turn in list(self._turns.values()):
            self._end(turn, "interrupted")

    @on()
    def _trace(self, event: Event) -> None:
        if event.copied:
            return
        self._count_tokens(event)
        turn = self._turns.get(event.session_id)
        if turn and (isinstance(event, TurnStarted) or event.log_id != turn.started.log_id):
            self._end(turn, "lost")
        elif turn and isinstance(event, TurnEnded | StateReset):
            self._end_with(turn, event)
        elif turn:
            turn.add(event)
        if isinstance(event, TurnStarted):
            turn = TurnSpans(self._tracer, self._durations, event, self._agent_name)
            self._turns[event.session_id] = turn

    @on(SessionRemoved)
    def _removed(self, notice: SessionRemoved) -> None:
        turn = self._turns.get(notice.session_id)
        if turn is not None and turn.started.log_id == notice.log_id:
            self._end(turn, "deleted")

    @on(TurnStarted)
    async def _guard(self, event: TurnStarted) -> None:
        # Spawned from an async handler, because drain() would wait for a plain one's task.
        turn = self._turns.get(event.session_id)
        if turn is not None and turn.started == event:
            self.bus.spawn(self._await_end, turn)

    async def _await_end(self, turn: TurnSpans) -> None:
        """End the spans if another process ends the turn or deletes it: no handler hears that."""
        session = self.bus.session(turn.started.session_id)
        with suppress(SessionDeleted):
            async with session.follow(turn.started.cursor) as feed:
                async for item in feed:
                    # A snapshot of the same log follows an erasure.
                    if item.cursor.rpartition(".")[0] != turn.started.log_id:
                        break
                    if isinstance(item, TurnEnded | StateReset):
                        if self._is_open(turn):
                            # If the commit is this bus's own, let it reach `_trace` first.
                            await session.update(lambda state: None)
                        return self._end_with(turn, item)
                else:
                    return None  # The bus is closing, and the turn may yet finish.
        return self._end(turn, "deleted")

    def _end_with(self, turn: TurnSpans, event: TurnEnded | StateReset) -> None:
        if isinstance(event, TurnEnded):
            self._end(turn, event.outcome, event.at, event.error)
        else:
            self._end(turn, "reset", event.at)

    def _end(
        self, turn: TurnSpans, outcome: str, at: datetime | None = None, error: str | None = None
    ) -> None:
        if self._is_open(turn):
            del self._turns[turn.started.session_id]
            turn.end(outcome, at or datetime.now(UTC), error)

    def _is_open(self, turn: TurnSpans) -> bool:
        return self._turns.get(turn.started.session_id) is turn

    def _count_tokens(self, event: Event) -> None:
        if isinstance(usage := event.spent, Usage):  # A plugin's event may have such a field.
            message = getattr(event, "message", None) or getattr(event, "summary", None)
            source = message.source if message else Source("model")
            for kind, count in ("input", usage.input_tokens), ("output", usage.output_tokens):
                self._tokens.record(count, model_attributes(source) | {"gen_ai.token.type": kind})
