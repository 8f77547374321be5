"""Code as a user would write it, for mypy --strict. Each ignored line must be an error."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, assert_type

import attrs
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from statebus import (
    AppState,
    Bucket,
    FileBlock,
    ImmutableState,
    Message,
    MessageWindow,
    Permissions,
    Plugin,
    Rule,
    SessionInfo,
    Snapshot,
    StateBus,
    Subscriber,
    SubscriberInfo,
    Task,
    TextBlock,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
    Usage,
    blocking,
    current_tool,
    guard,
    on,
    signals,
)
from statebus.errors import RefusedError, StepLimitError
from statebus.events import (
    BranchSwitched,
    ChildStarted,
    ContentErased,
    Event,
    MessageAdded,
    MessageQueued,
    MessageWithdrawn,
    RecordsDeleted,
    RecordStored,
    RuleAdded,
    RunEnded,
    RunStarted,
    SessionRemoved,
    ToolExecuted,
    ToolProgressed,
    ToolStarted,
    VariableChanged,
)
from statebus.formats import gemini, openai_chat, openai_responses
from statebus.formats.files import Conversation, Problem
from statebus.plugins import Catalog, JsonlSink, SearchHit, UsageTotal, Worker
from statebus.stores import (
    Append,
    Database,
    Listing,
    MemoryStore,
    Progress,
    Rewrite,
    Roster,
    Store,
)
from statebus.stores.sqlite import SQLiteStore
from statebus.testing import contract
from statebus.web import create_app, event_stream


@attrs.frozen
class Titled(Event):
    type = "titler.titled"
    title: str


class Titler(Plugin):
    @on(MessageAdded)
    async def title(self, event: MessageAdded) -> None:
        await self.bus.session(event.session_id).emit(Titled(event.message.text))


@dataclass
class Cart:
    total: int


def on_variable(event: VariableChanged) -> None: ...


def on_either(event: MessageAdded | ToolExecuted) -> None: ...


def plain() -> None:
    state = AppState("s")
    state.subscribe(lambda event: event.message.text, MessageAdded)
    state.subscribe(on_variable, MessageAdded)  # type: ignore[arg-type]
    state.add_message(Message.assistant([TextBlock("a"), ToolUseBlock("f", {"q": 1})], id="m"))
    state.set_permissions(rules=[Rule("ask", "pay")])
    state.add_task(Task("Ship", blocked_by=["build"]))
    assert_type(state.messages, Sequence[Message])
    assert_type(state.variables, Mapping[str, Any])
    assert_type(state.snapshot().add_message(Message.user("Hi")), ImmutableState)
    assert_type(state.get_bucket(Bucket("cart", Cart)), Cart | None)
    state.seq = 3  # type: ignore[misc]


async def main() -> None:
    async with StateBus("chat.db", plugins=[Titler(), "token_counter"]) as bus:
        bus.subscribe(lambda event: event.message.text, MessageAdded)
        bus.subscribe(lambda event: event.key, MessageAdded)  # type: ignore[attr-defined]
        bus.subscribe(lambda event: event.message)  # type: ignore[attr-defined]
        bus.subscribe(on_either, MessageAdded, ToolExecuted)
        bus.subscribe(on_variable, MessageAdded)  # type: ignore[arg-type]
        session = bus.session("alice")
        await session.add_message("not a message")  # type: ignore[arg-type]
        await session.set_variable("n", 1, scope="session")
        assert_type(await session.update(lambda state: state.seq), int)
        assert_type(await bus.sessions(), list[SessionInfo])
        async with session.transaction() as state:
            assert_type(state, AppState)
        async with session.follow() as feed:
            assert_type(await anext(feed), Event | Snapshot)
        async with session.watch(lambda state: state.token_count) as values:
            assert_type(await anext(values), int)
        async with session.turn(if_busy="reject") as turn:
            window = MessageWindow(max_tokens=8000).select(await turn.snapshot(), system="Hi")
            async with turn.reply() as reply:
                await reply.text(window[-1].text)
            assert_type(await turn.run_tool(reply.tool_calls[0], len), ToolResultBlock)


async def research(question: str) -> str:
    await current_tool().progress("Asking")
    child = await current_tool().child_session({"agent": "researcher"})
    await child.send(Message.user(question, id="task"))
    return (await child.answered()).messages[-1].text


async def agent(turn: Turn) -> None:
    async for window in turn.steps({"research": research}, system="Hi", retry_safe=["research"]):
        assert_type(window, list[Message])


def plain_research(question: str) -> str:
    blocking.current_tool().progress("Asking")
    child = blocking.current_tool().child_session()
    assert_type(child.send(Message.user(question), mode="steer"), bool)
    return child.answered().messages[-1].text


def plain_agent(turn: blocking.Turn) -> None:
    for window in turn.steps({"research": plain_research}, max_steps=None):
        assert_type(window, list[Message])


async def content(bus: StateBus) -> None:
    session = bus.session("alice")
    block = await session.attach(b"Buy tea", name="notes.txt")
    assert_type(block, FileBlock)
    assert_type(await session.read_attachment(block), bytes)
    async for piece in session.stream_attachment(block.id):
        assert_type(piece, bytes)
    assert_type(await session.attachments(), list[FileBlock])
    assert_type(await session.load_attachments([Message.user([block])]), list[Message])
    assert_type(await session.erase("m1"), int)
    await session.erase(before="yesterday")  # type: ignore[arg-type]
    assert_type(await bus.delete_sessions({"user": "u42"}), list[str])


async def runs() -> None:
    Worker(plain_agent)  # type: ignore[arg-type]
    blocking.Worker(agent)  # type: ignore[arg-type]
    blocking.Worker(plain_agent, drain="soon")  # type: ignore[arg-type]
    blocking.StateBus(plugins=[blocking.Worker(plain_agent, concurrency=8)])
    async with StateBus(plugins=[Worker(agent, where={"agent": "researcher"})]) as bus:
        session = bus.session("alice")
        assert_type(await session.send(Message.user("Hi"), mode="interrupt"), bool)
        await session.send(Message.user("Hi"), mode="now")  # type: ignore[arg-type]
        assert_type(await session.withdraw("m1"), bool)
        await session.approve("m2:0", input={"question": "Why?"})
        assert_type(await session.total_usage(), Usage)
        state = await session.answered()
        assert_type(state.inbox, Sequence[Message])
        assert_type(state.run_id, str | None)
        assert_type(state.tool_progress, Mapping[str, str])
        assert_type(state.children, Mapping[str, str])
        assert_type(bus.stats().running + bus.stats().waiting, int)
        assert_type((await bus.sessions())[0].abandoned, bool)


async def limited_agent(turn: Turn) -> None:
    window = MessageWindow(max_bytes=5_000_000)
    try:
        async for _ in turn.steps(window=window, max_steps=3, timeout=30, outside=["pay"]):
            async with turn.reply(buffered=True) as reply:
                await reply.tool_call("research", {"question": "Why?"})
            await turn.run_tool(reply.tool_calls[0], {"research": research}, retry_safe=True)
    except StepLimitError:
        assert_type(await turn.regenerate(), Message)
    assert_type(turn.cancelled, bool)
    MessageWindow(max_bytes="all")  # type: ignore[arg-type]


async def branches(bus: StateBus) -> None:
    session = bus.session("alice")
    assert_type(await session.regenerate("m2"), Message)
    await session.switch_to("m2")
    await session.switch_to(2)  # type: ignore[arg-type]
    state = await session.snapshot()
    assert_type(state.alternatives(None), Sequence[str])
    assert_type(state.find_message("m2"), Message | None)
    assert_type(state.answer, str | None)
    async with session.transaction() as working:
        working.switch_to("m2")
        assert_type(working.regenerate(), Message)
        assert_type(working.send(Message.user("Again"), "interrupt"), bool)
        assert_type(working.finish_tool("m2:0", "paid"), ToolResultBlock)
        working.approve("m2:1", input={"amount": 3})


async def records(bus: StateBus) -> None:
    session = bus.session("alice")
    await session.set_record("graph/1", b"{}", about=["m1"])
    await session.set_record("graph/1", "{}")  # type: ignore[arg-type]
    state = await session.snapshot()
    assert_type(state.record_keys("graph/"), list[str])
    assert_type(state.record_seq("graph/1"), int | None)
    assert_type(state.erased_at, int)
    assert_type(await session.read_records(["graph/1"]), dict[str, bytes])
    await session.delete_records(["graph/1"])
    await session.purge_records()
    assert_type(await bus.session("copy").restore(await session.history(), partial=True), int)


async def uploads(turn: Turn, pieces: AsyncIterator[bytes]) -> None:
    await turn.attach(Path("notes.txt"), id="notes")
    await turn.attach(pieces, media_type="image/png")
    await turn.attach(3)  # type: ignore[arg-type]
    block = await turn.find_attachment("notes")
    assert_type(block.replace(name="list.txt"), FileBlock)
    assert_type((block.id, block.media_type, block.size), tuple[str, str, int])
    assert_type((block.name, block.data), tuple[str | None, bytes | None])
    message = Message.user([FileBlock("notes", media_type="text/plain", size=7)])
    assert_type(message.attachments[0], FileBlock)
    assert_type(message.erased, bool)
    assert_type(await turn.session.erase(before=datetime.now(UTC)), int)


class Billing(Plugin):
    @guard
    def scrub(self, session_id: str, message: Message) -> Message | None:
        if "PIN" in message.text:
            raise RefusedError("It holds a PIN.")
        return None

    @guard  # type: ignore[type-var]
    async def scrub_later(self, session_id: str, message: Message) -> None: ...

    @on(MessageAdded, durable=True, start="now", retries=3, backoff=1)
    async def charge(self, event: MessageAdded) -> None:
        assert_type(event.copied, bool)

    @on(durable="audit", start="later")  # type: ignore[arg-type]
    async def audit(self, event: Event) -> None: ...


async def on_batch(events: list[MessageAdded]) -> None: ...


async def on_news(event: Event) -> None:
    match event:
        case MessageQueued():
            assert_type(event.message, Message)
        case MessageWithdrawn() | RunStarted():
            assert_type(event.message_id, str)
        case RunEnded():
            assert_type(event.error, str | None)
        case BranchSwitched():
            assert_type(event.after, str | None)
        case ToolStarted():
            assert_type(event.retry_safe, bool)
        case ToolProgressed():
            assert_type((event.call_key, event.text), tuple[str, str])
        case ChildStarted():
            assert_type(event.child_id, str)
        case RuleAdded():
            assert_type(event.rule, Rule)
        case RecordStored():
            assert_type(event.value, bytes | None)
            assert_type(event.about, tuple[str, ...] | None)
        case RecordsDeleted():
            assert_type(event.keys, tuple[str, ...])
        case ContentErased():
            assert_type(event.message_ids, tuple[str, ...])
            assert_type((event.first_seq, event.last_seq), tuple[int, int])
        case SessionRemoved():
            assert_type(event.missed, int)


async def subscribers() -> None:
    rules = Permissions(rules=[Rule("deny", "rm")])
    plugins = [Billing(), JsonlSink("logs", backfill=False, remove_deleted=True)]
    bus = StateBus(plugins=plugins, permissions=rules, catch_up_timeout=1, max_age=9, upload_ttl=9)
    try:
        assert_type(bus.guarded("alice", Message.user("Hi")), Message)
    except RefusedError as error:
        assert_type(error.reason, str)
    signals.run_ended.connect(print)
    bus.subscribe(on_news, Event, ContentErased, SessionRemoved, durable="news", start="now")
    bus.subscribe(on_batch, MessageAdded, durable="billing", batch=True, retries=0, backoff=1)
    bus.subscribe(on_batch, MessageAdded, durable="billing")  # type: ignore[arg-type]
    assert_type(await bus.subscribers(), list[SubscriberInfo])
    billing = assert_type(bus.subscriber("billing"), Subscriber)
    info = await billing.info()
    assert_type((info.name, info.workers, info.idle, info.lag), tuple[str, int, float, int])
    assert_type(info.parked[0].seq, int | None)
    assert_type(await billing.retry() + await billing.rewind("alice"), int)
    await billing.skip("alice", through=3)
    await billing.remove()


async def listings(bus: StateBus, catalog: Catalog) -> None:
    async for info in bus.sessions(status="waiting"):
        assert_type(info.status, Literal["idle", "running", "waiting", "error"] | None)
    async with bus.watch_sessions(where={"user": "u42"}, status="idle", recover=True) as pages:
        async for page in pages:
            assert_type(page, list[SessionInfo])
    async with bus.session("alice").follow(recover=True) as feed:
        assert_type(await anext(feed), Event | Snapshot)
    await Catalog("catalog.db", keep_metadata=["user"]).rebuild()
    (hit,) = await catalog.search("refund", where={"user": "u42"}, role="user", tool="book")
    assert_type(hit, SearchHit)
    assert_type((hit.message_id, hit.seq, hit.at, hit.snippet), tuple[str, int, datetime, str])
    (total,) = await catalog.usage(by=["user", "day"], since=date(2026, 1, 1))
    assert_type(total, UsageTotal)
    assert_type((total.calls, total.usage, total.dollars), tuple[int, Usage, Decimal | None])


def without_a_loop(bus: blocking.StateBus) -> None:
    session = bus.session("alice")
    assert_type(blocking.current_tool(), blocking.RunningTool)
    assert_type(blocking.current_tool().state, ImmutableState)
    assert_type(session.withdraw("m1"), bool)
    assert_type(session.regenerate(), Message)
    session.switch_to(2)  # type: ignore[arg-type]
    session.approve("m2:0", input={"amount": 3})
    assert_type(session.total_usage(), Usage)
    block = assert_type(session.attach(iter([b"Buy tea"]), name="notes.txt"), FileBlock)
    assert_type(session.find_attachment(block.id), FileBlock)
    assert_type(session.read_attachment(block), bytes)
    assert_type(next(session.stream_attachment(block)), bytes)
    assert_type(session.attachments(), list[FileBlock])
    assert_type(session.load_attachments([]), list[Message])
    session.set_record("graph/1", b"{}")
    assert_type(session.read_records(["graph/1"]), dict[str, bytes])
    session.delete_records(["graph/1"])
    session.purge_records()
    assert_type(session.erase("m1"), int)
    assert_type(session.restore([], partial=True), int)
    assert_type(bus.guarded("alice", Message.user("Hi")), Message)
    assert_type(bus.delete_sessions({"user": "u42"}), list[str])
    assert_type(bus.store, Store)
    with bus.watch_sessions(status="waiting") as pages:
        assert_type(next(pages), list[SessionInfo])
    bus.subscribe(on_variable, VariableChanged, durable="values", start="now")
    bus.subscribe(on_variable, MessageAdded, durable="values")  # type: ignore[arg-type]
    assert_type(bus.subscribers(), list[SubscriberInfo])
    assert_type(bus.subscriber("values").info(), SubscriberInfo)


async def formats(turn: Turn, chunks: AsyncIterator[object], read: Conversation) -> None:
    messages = assert_type(gemini.from_request({"contents": []}), list[Message])
    assert_type(gemini.to_request(messages, config={"temperature": 0}), dict[str, Any])
    assert_type(await gemini.record(turn, chunks, id="m2"), Message)
    assert_type(openai_chat.to_request(messages, audio=False), dict[str, Any])
    assert_type(await openai_chat.record(turn, chunks, require_finish_reason=False), Message)
    assert_type(openai_responses.from_item({}, previous=messages[0], opaque=True), Message)
    marked = assert_type(openai_responses.with_marks(messages, max_bytes=9), list[Message])
    assert_type(openai_responses.to_items(marked), list[dict[str, Any]])
    assert_type(read.attachments[0], tuple[FileBlock, Path])


def on_problem(problem: Problem) -> None:
    assert_type(problem.bookkeeping, bool)


def serve(bus: StateBus, catalog: Catalog, request: Request) -> Response:
    app = create_app(
        bus,
        lambda request, session_id, action: session_id == request.user,
        inbox=True,
        list_where=lambda request: {"user": request.user},
        new_metadata=lambda request, message: {"user": request.user},
        catalog=catalog,
        client_tools=["confirm"],
        client_variables=["theme"],
        max_upload=2**20,
    )
    assert_type(app, Starlette)
    return event_stream(request, bus, "alice", recover=False, is_allowed=lambda: True)


class AuditedStore(MemoryStore):
    async def rewrite(self, append: Append, changes: Rewrite) -> bool | None:
        assert_type(changes.records, Sequence[tuple[int, bytes]])
        return await super().rewrite(append, changes)


class TestAuditedStore(
    contract.FileContract,
    contract.PackContract,
    contract.PositionContract,
    contract.RewriteContract,
    contract.StatusContract,
    contract.SubscriberContract,
): ...


async def optional_store_methods(bus: StateBus) -> None:
    store = assert_type(bus.store, Store)
    if store.can_pack:
        assert_type(await store.pack(0, 100), int)
        await store.reclaim()
    if store.keeps_files and store.can_rewrite:
        await store.write_chunk("alice", "notes", 0, b"Buy tea")
        assert_type(await store.read_chunk("alice", "notes", 0), bytes | None)
        assert_type(await store.link_files("bob", ["notes"]), set[str])
        assert_type(await store.loose_links(60, 100), list[tuple[str, str]])
        await store.settle_links("bob", ["notes"], [], 60)
    if store.keeps_status:
        assert_type(await store.sessions_by_status("waiting", 100), list[Listing])
        assert_type(await store.leased(["alice"]), set[str])
    if store.keeps_subscribers:
        await store.add_subscriber("billing", False)
        assert_type(await store.subscribers(), dict[str, Roster])
        assert_type(await store.attend("billing", "worker", 15), Roster | None)
        assert_type(await store.backlog("billing", None, 9), tuple[list[Progress], str | None])
        assert_type(await store.removals("billing", 0, 9), list[Progress])
        (place,) = await store.progress("billing", ["alice"])
        assert_type(await store.advance("billing", [(place, place._replace(seq=3))]), list[bool])
        assert_type(await store.remove_subscriber("billing"), bool)
    async with SQLiteStore("chat.db").sql_database() as database:
        assert_type(database, Database)
        assert_type(await database.read("SELECT ?", [1]), list[tuple[Any, ...]])
