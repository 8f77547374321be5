import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as names
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.trace import SpanKind, StatusCode

from statebus import Message, StateBus, Usage
from statebus.formats import openai_chat
from statebus.plugins import Worker
from statebus.plugins.otel import OpenTelemetry
from tests.engine.support import Gate
from tests.formats.streams import chat_reply
from tests.plugins.support import running, until
from tests.runs.support import Counted, Model, answered, say

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


class Telemetry(SpanProcessor):
    def __init__(self):
        self.started = 0
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(self)
        tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.plugin = OpenTelemetry(agent_name="a1", tracer_provider=tracers, meter_provider=meters)

    def on_start(self, span, parent_context=None):
        self.started += 1

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def errors(self):
        return {span.name: span.attributes.get("error.type") for span in self.spans}

    def points(self, name):
        data = self._reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return [point for m in found if m.name == name for point in m.data.data_points]

    def tokens(self):
        points = self.points(gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE)
        return {point.attributes[names.GEN_AI_TOKEN_TYPE]: point.sum for point in points}


@pytest.fixture
def otel():
    telemetry = Telemetry()
    yield telemetry
    assert telemetry.started == len(telemetry.spans)


async def exchange(session, tool=lambda q: "secret"):
    async with session.turn() as turn:
        await turn.add_message(Message.user("secret"))
        async with turn.reply(provider="openai", model="m1") as reply:
            await reply.tool_call("search", {"q": "secret"}, id="c1")
            await reply.usage(Usage(100, 7, cache_read_tokens=90))
            reply.stop_reason = "tool_calls"
        await turn.run_tool(reply.tool_calls[0], tool)


async def test_a_turn_is_a_trace_named_by_the_conventions(target, otel):
    async with running(target, otel.plugin) as bus:
        await exchange(bus.session("a"))
    chat, tool, turn = otel.spans
    operations = names.GenAiOperationNameValues
    assert [span.name for span in otel.spans] == [
        f"{operations.CHAT.value} m1",
        f"{operations.EXECUTE_TOOL.value} search",
        f"{operations.INVOKE_AGENT.value} a1",
    ]
    assert (chat.parent, tool.parent, turn.parent) == (turn.context, turn.context, None)
    assert turn.start_time < chat.start_time < chat.end_time <= tool.start_time < turn.end_time
    assert chat.kind == SpanKind.CLIENT
    assert dict(chat.attributes) == {
        names.GEN_AI_OPERATION_NAME: "chat",
        names.GEN_AI_CONVERSATION_ID: "a",
        names.GEN_AI_PROVIDER_NAME: "openai",
        names.GEN_AI_REQUEST_MODEL: "m1",
        names.GEN_AI_RESPONSE_MODEL: "m1",
        names.GEN_AI_RESPONSE_FINISH_REASONS: ("tool_calls",),
        names.GEN_AI_USAGE_INPUT_TOKENS: 100,
        names.GEN_AI_USAGE_OUTPUT_TOKENS: 7,
        names.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: 90,
        names.GEN_AI_USAGE_CACHE_CREATION_INPUT_TOKENS: 0,
        "gen_ai.usage.cache_write.input_tokens": 0,
        names.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS: 0,
    }
    assert tool.attributes[names.GEN_AI_TOOL_NAME] == "search"
    assert tool.attributes[names.GEN_AI_TOOL_CALL_ID] == "c1"
    assert turn.attributes[names.GEN_AI_AGENT_NAME] == "a1"
    assert otel.tokens() == {"input": 100, "output": 7}
    assert [p.count for p in otel.points(gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION)] == [1]
    assert not any("secret" in span.to_json() for span in otel.spans)


async def test_failures_are_marked_without_their_text(otel):
    async with running(None, otel.plugin) as bus:
        await exchange(bus.session("a"), lambda q: {}[q])
        assert otel.errors()["execute_tool search"] == "error"
        with pytest.raises(KeyError):
            async with bus.session("a").turn() as turn, turn.reply() as reply:
                await reply.text("secret")
                raise KeyError("secret")
    assert (otel.errors()["chat"], otel.errors()["invoke_agent a1"]) == ("interrupted", "KeyError")
    assert otel.spans[-1].status.status_code == StatusCode.ERROR
    assert not any("secret" in span.to_json() for span in otel.spans)


@pytest.mark.parametrize("by", ["this bus", "another"])
@pytest.mark.parametrize(("action", "outcome"), [("reset", "reset"), ("delete", "deleted")])
async def test_a_turn_that_is_taken_away_leaks_no_span(target, otel, by, action, outcome):
    async def tool(q):
        await bus.drain()
        await getattr((bus if by == "this bus" else other).session("a"), action)()
        await until(lambda: len(otel.spans) == 3)
        waited.append(True)

    waited = []
    async with running(target, otel.plugin) as bus, running(target) as other:
        with pytest.raises(Exception, match="no longer holds"):
            await exchange(bus.session("a"), tool)
    assert waited
    assert otel.errors() == {
        "chat m1": None,
        "execute_tool search": outcome,
        "invoke_agent a1": outcome,
    }


async def test_a_turn_that_is_open_when_the_bus_closes_leaks_no_span(otel):
    async def stuck(session):
        async with session.turn() as turn, turn.reply() as reply:
            await reply.text("half")
            await anyio.sleep_forever()

    async with StateBus(plugins=[otel.plugin], close_timeout=0.05) as bus:
        bus.spawn(stuck, bus.session("a"))
        await until(lambda: otel.started == 2)
    assert otel.errors() == {"chat": "interrupted", "invoke_agent a1": "interrupted"}


async def test_forks_and_restores_are_not_counted_again(target, otel):
    async with running(None) as earlier:
        await exchange(earlier.session("old"))
        old = await earlier.session("old").history()
    async with running(target, otel.plugin) as bus:
        await exchange(bus.session("a"))
        await bus.session("a").fork("whole")
        await bus.session("a").fork("mid-turn", seq=3)
        await bus.session("copy").restore(await bus.session("a").history())
        await bus.session("old").restore(old)
        assert (otel.started, otel.tokens()) == (3, {"input": 100, "output": 7})
        await exchange(bus.session("whole"))
    assert (otel.started, otel.tokens()) == (6, {"input": 200, "output": 14})


async def test_a_fork_of_what_another_bus_has_just_written_is_not_counted(target, otel):
    async with running(target, otel.plugin) as bus, running(target) as other:
        await exchange(other.session("a"))
        await bus.session("a").fork("copy")
    assert (otel.started, otel.tokens()) == (0, {})


async def test_a_deletion_ends_the_spans_before_it_returns(target, otel):
    async with running(target, otel.plugin) as bus:
        with pytest.raises(Exception, match="no longer holds"):
            async with bus.session("a").turn() as turn:
                await bus.session("a").delete()
                errors = otel.errors()
                await turn.add_message(Message.user("Too late"))
    assert errors == {"invoke_agent a1": "deleted"}


async def test_recovering_a_crashed_turn_opens_no_span_for_it(target, otel):
    async with running(None) as source, running(target) as crashed:
        await exchange(source.session("a"))
        log = await source.session("a").history()
        started = next(event.seq for event in log if event.type == "tool_started")
        await crashed.session("a").restore(log[:started])
    async with running(target, otel.plugin) as bus:
        await exchange(bus.session("a"))
        ends = [e.outcome for e in await bus.session("a").history() if e.type == "turn_ended"]
    assert ends == ["abandoned", "completed"]
    assert [span.attributes.get("error.type") for span in otel.spans] == [None] * 3


async def test_usage_outside_a_reply_is_counted(otel):
    async with running(None, otel.plugin) as bus:
        session = bus.session("a")
        await session.record_usage(Usage(1, 2))
        await session.add_message(Message.assistant("Hi", usage=Usage(10, 20)))
        await session.compact(lambda _: Message.assistant("short", usage=Usage(100, 200)), keep=0)
    assert otel.tokens() == {"input": 111, "output": 222}


async def test_a_recorded_reply_is_named_after_the_model_that_its_stream_names(target, otel):
    async with running(target, otel.plugin) as bus, bus.session("a").turn() as turn:
        await openai_chat.record(turn, chat_reply("Hello"))
    chat, _ = otel.spans
    (duration,) = otel.points(gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION)
    models = [found.attributes[names.GEN_AI_REQUEST_MODEL] for found in (chat, duration)]
    assert (chat.name, models) == ("chat test", ["test", "test"])


@pytest.mark.parametrize("waits_for", ["a person", "an executor"])
async def test_a_run_that_waits_leaves_no_span_open_and_none_failed(target, otel, waits_for):
    asks = waits_for == "a person"
    agent = Model({"t": Counted()}) if asks else Model(outside=["t"])
    async with running(target, otel.plugin, Worker(agent)) as bus:
        session = bus.session("a")
        await session.set_permissions(mode="ask" if asks else "allow")
        await say(session, "use t")
        await until(lambda: "invoke_agent a1" in otel.errors())
        assert otel.started == len(otel.spans)
        (key,) = (await session.snapshot()).tool_calls
        await (session.approve(key) if asks else session.finish_tool(key, "ok"))
        await answered(session)
    names = sorted(span.name for span in otel.spans)
    assert names == ["chat", "chat", "execute_tool t", "invoke_agent a1", "invoke_agent a1"]
    assert {span.status.status_code for span in otel.spans} == {StatusCode.UNSET}


async def test_each_start_of_a_call_that_is_safe_to_retry_has_its_own_span(target, otel):
    tool = Counted(Gate())
    async with running(target, otel.plugin) as bus, bus.session("a").turn() as turn:
        async with turn.reply() as reply:
            await reply.tool_call("t")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: turn.run_tool(reply.tool_calls[0], tool, retry_safe=True))
            await tool.gate.reached.wait()
            tasks.cancel_scope.cancel()
        await turn.run_tool(reply.tool_calls[0], Counted(), retry_safe=True)
    cut, whole = (span for span in otel.spans if span.name == "execute_tool t")
    assert [span.attributes.get("error.type") for span in (cut, whole)] == ["interrupted", None]
    assert cut.end_time <= whole.start_time
