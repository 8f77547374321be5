"""A Chat Completions stream as a reply."""

from collections.abc import Awaitable, Mapping
from typing import Any

from statebus import Message, OpaqueBlock, Reply, TextBlock, ThinkingBlock, Turn
from statebus.formats._calls import cut_off, discarded, lacks_arguments
from statebus.formats._mending import FIELDS_ONLY
from statebus.formats._openai import opaque
from statebus.formats._stream import Recorder, Stream, record_with, reported
from statebus.formats._wire import CHAT, Json, as_list, as_object, noted, other_fields, string
from statebus.formats.openai_chat._fragments import LEGACY, Call, Fragment, call_for
from statebus.formats.openai_chat._merging import merged
from statebus.formats.openai_chat._read import REASONING_FIELDS, field_block
from statebus.values import freeze

#: The finish reasons of a reply that the model ended itself. Any other may have cut a call off.
WHOLE = ("stop", "tool_calls", "function_call", "tool_call", "tool_use", "end_turn", "eos")
#: The words for a token limit, which a gateway may give beside a finish reason of "tool_calls".
_LIMITS = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
#: The finish reasons after which no call may run. Gateways pass on their provider's word.
VOID = (
    *("content_filter", "refusal", "schema_enforcement_failed", "safety", "sensitive"),
    *("prohibited_content", "malformed_function_call", "guardrail_intervened"),
)
_USUAL = frozenset(("role", "content", "tool_calls", LEGACY))
#: Fields of a delta that describe the stream. They are kept, and not sent back.
_OUTPUT_ONLY = ("index", "token_id", "token_ids", "logprobs", "channel", "executed_tools")


async def record(
    turn: Turn, stream: Stream, *, id: str | None = None, require_finish_reason: bool = True
) -> Message:
    """Stream choice 0 of one response into a reply of ``turn``, and return its message.

    ``stream`` is sync or async, gives dicts or the SDK's objects, and is closed at the end. If it
    breaks off or reports an error, what arrived is stored as interrupted and `StreamError` is
    raised. An empty reply is returned but not stored. ``id`` is the id to give the message.

    Set ``require_finish_reason`` to False for a server that ends whole streams without one.
    """
    return await record_with(_Recorder, turn, stream, id, needs_reason=require_finish_reason)


class _Run:
    """Parts of ``content`` in a row that have one type: text, or Mistral's thinking."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.texts: list[str] = []
        self.fields: list[Json] = []
        self.others: list[Json] = []

    def block(self) -> TextBlock | ThinkingBlock:
        text, fields = "".join(self.texts), merged(self.fields)
        if self.kind == "text":
            return TextBlock(text, extra=noted(CHAT, fields=fields))
        extra = noted(CHAT, in_content=True, fields=fields, others=self.others)
        return ThinkingBlock(text, extra=extra)


class _Recorder(Recorder):
    """Passes text on as it comes. The rest waits, since a stream can go on after its finish."""

    provider = "openai"
    hint = " (if this server sends no finish reason, pass require_finish_reason=False)"

    def __init__(self, reply: Reply, needs_reason: bool) -> None:
        super().__init__(reply)
        self.needs_reason = needs_reason
        self.runs: list[_Run] = []
        self.run: _Run | None = None
        self.calls: list[Call] = []
        self.deltas: list[Json] = []
        self.reasoning_field: str | None = None
        self.reasons: list[str] = []
        self.has_choice = self.has_usage = False

    def wants_more(self) -> bool:
        return True

    def unwrap(self, event: Any) -> Any:
        # The SDK's .stream() helper wraps each chunk, among events that only repeat it.
        if type(event) is dict or hasattr(event, "choices") or not hasattr(event, "type"):
            return event
        return getattr(event, "chunk", {})

    async def feed(self, event: Mapping[str, Any]) -> None:
        if event.get("error"):
            raise reported(event["error"])
        if (model := event.get("model")) and model != self.reply.model:
            self.reply.model = string(event, "model")
        usage = event.get("usage")
        for entry in as_list(event.get("choices") or [], "'choices'"):
            choice = as_object(entry, "a choice")
            if not choice.get("index"):
                self.has_choice, usage = True, usage or choice.get("usage")
                delta = as_object(choice.get("delta") or {}, "'delta'")
                if len(delta) == 1 and type(text := delta.get("content")) is str and text:
                    await self.add_text("text", text)  # Most deltas are just this.
                else:
                    await self.extend(delta)
                if choice.get("finish_reason"):
                    self.take_reason(choice)
        if usage:
            self.has_usage = True
            await self.count(usage)

    def take_reason(self, choice: Mapping[str, Any]) -> None:
        reason = string(choice, "finish_reason")
        if reason == "error":
            raise reported(choice.get("error") or 'the finish reason "error"')
        if self.reply.stop_reason is None or reason.lower() not in WHOLE:
            self.reply.stop_reason = reason
        self.reasons += [reason.lower(), str(choice.get("native_finish_reason")).lower()]
        self.finished = True

    async def extend(self, delta: Mapping[str, Any]) -> None:
        if not _USUAL.issuperset(delta):
            await self.extend_fields(other_fields(delta, _USUAL))
        if content := delta.get("content"):
            await self.extend_content(content)
        if fragments := delta.get("tool_calls"):
            for fragment in as_list(fragments, "'tool_calls'"):
                await self.extend_call(Fragment(as_object(fragment, "a tool call")))
        if delta.get(LEGACY):
            await self.extend_call(Fragment({"index": LEGACY, "function": delta[LEGACY]}))

    async def extend_fields(self, fields: Json) -> None:
        if fields.get("reasoning") == fields.get("reasoning_content") and fields.get("reasoning"):
            # vLLM, for one, sends the same text under both names.
            del fields["reasoning_content" if self.reasoning_field == "reasoning" else "reasoning"]
        if any(value is not None for value in fields.values()):
            self.deltas.append(fields)
            await self.show(fields)

    async def show(self, fields: Json) -> None:
        """Let viewers see the text that comes beside the content."""
        texts = {key: value for key, value in fields.items() if value and isinstance(value, str)}
        field = self.reasoning_field or next(filter(texts.get, REASONING_FIELDS), None)
        if field in texts:
            self.reasoning_field = field
            await self.reply.thinking(texts[field], part=field)
        if "refusal" in texts:
            await self.reply.text(texts["refusal"], part="refusal")
        if isinstance(audio := fields.get("audio"), dict) and audio.get("transcript"):
            await self.reply.text(string(audio, "transcript"), part="audio")

    async def extend_content(self, content: object) -> None:
        parts = [content] if isinstance(content, str | Mapping) else content
        for given in as_list(parts, "'content', unless it is a string,"):
            if isinstance(given, str):
                await self.add_text("text", given)
                continue
            part = as_object(given, "a part")
            kind = string(part, "type")
            if kind not in ("text", "thinking"):
                self.run = None
                await self.reply.block(opaque(part, CHAT))
                continue
            inner = part.get(kind) or ""
            listed = [{"text": inner}] if isinstance(inner, str) else as_list(inner, repr(kind))
            items = [other_fields(as_object(item, f"a part of {kind!r}"), ()) for item in listed]
            await self.add_text(kind, "".join(string(i, "text") for i in items if "text" in i))
            self.runs[-1].others += [item for item in items if "text" not in item]
            if len(part) > 2:
                self.runs[-1].fields.append(other_fields(part, ("type", kind)))

    def add_text(self, kind: str, text: str) -> Awaitable[None]:
        run = self.run
        if run is None or run.kind != kind:
            run = self.run = _Run(kind)
            self.runs.append(run)
        run.texts.append(text)
        return (self.reply.text if kind == "text" else self.reply.thinking)(text, run)

    async def extend_call(self, fragment: Fragment) -> None:
        call = call_for(self.calls, fragment)
        if call is None:
            return
        call.add(fragment)
        if len(call.fragments) == 1:
            await self.reply.start_call(call.name, id=call.id, part=call)
        await self.reply.arguments(fragment.piece, part=call)

    async def end(self, *, whole: bool) -> None:
        self.finished |= whole and self.has_choice and not self.needs_reason
        fields = merged(self.deltas)
        if not self.finished:
            # A thought without its signature, say, would be refused if it were sent back.
            shown = (self.reasoning_field or "", "refusal")
            self.reply.extra = freeze(noted(CHAT, output=other_fields(fields, shown)))
            return
        void = next((reason for reason in self.reasons if reason in VOID), None)
        await self.end_calls("refusal" if fields.get("refusal") else void, whole)
        for run in self.runs:
            if run.kind == "thinking" or run.fields:
                await self.reply.block(run.block(), part=run)
        await self.end_fields(fields)

    async def end_calls(self, void: str | None, whole: bool) -> None:
        reason = self.reply.stop_reason
        at_limit = any(word in _LIMITS for word in self.reasons)
        # Without a finish reason, only the usage shows that the server had no more to say.
        whole &= reason.lower() in WHOLE and not at_limit if reason else self.has_usage
        for call in self.calls:
            block, is_last = call.block(), call is self.calls[-1]
            unfinished = not whole and lacks_arguments(block) and (is_last or not call.has_text)
            # vLLM, for one, fills in "{}" for a call that got no further than its name.
            if unfinished or (at_limit and is_last and not block.input):
                block = cut_off(block)
            await self.reply.block(discarded(block, void) if void else block, part=call)

    async def end_fields(self, fields: Json) -> None:
        for field in (*REASONING_FIELDS, "refusal"):
            text = fields.get(field)
            if not isinstance(text, str) or not (text.strip() or field == "refusal"):
                continue  # Blank reasoning stays a field, which some servers want back.
            del fields[field]
            if text:
                await self.reply.block(field_block(field, text), part=field)
        if isinstance(fields.get("audio"), dict):
            fields["audio"].pop("transcript", None)
        output = {key: fields.pop(key) for key in _OUTPUT_ONLY if key in fields}
        self.reply.extra = freeze(noted(CHAT, fields=fields, output=output))
        if self.reply.current() is None and any(fields.values()):
            # A reply with no block is not stored.
            await self.reply.block(OpaqueBlock(FIELDS_ONLY))
