"""What erasing takes out of one log, and what it leaves."""

import threading
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from statebus import (
    Message,
    OpaqueBlock,
    Rule,
    StateBus,
    ToolUseBlock,
    Usage,
    current_tool,
)
from statebus.errors import (
    CommitUnknownError,
    InvalidValueError,
    NotFoundError,
    ReentrantError,
    SetupError,
)
from statebus.events import ContentErased, Event
from statebus.stores import MemoryStore
from tests.engine.support import Gate, Tapped, eventually, reached, seqs
from tests.erasure.support import SECRET, check_clean, dump, tell
from tests.loop.support import asked, check_window, statuses
from tests.runs.support import Counted, Model, answered, events, say, texts, working

pytestmark = pytest.mark.anyio


async def test_a_message_keeps_its_place_and_loses_every_version(session, elsewhere):
    await session.set_metadata(user="u42")
    await session.add_message(Message.user("before"))
    await session.add_message(Message.user(SECRET, id="m", metadata={"raw": SECRET}))
    await session.replace_message("m", f"still {SECRET}")
    await session.add_message(Message.assistant("after", usage=Usage(input_tokens=9)))
    old, log = await elsewhere.snapshot(), await session.history()
    assert await session.erase("m") == 1
    new = await check_clean(elsewhere)
    assert new == await check_clean(session)
    assert [(m.id, m.erased) for m in new.messages] == [(m.id, m.id == "m") for m in old.messages]
    assert (new.messages[::2], new.usage, new.metadata) == (
        old.messages[::2],
        old.usage,
        old.metadata,
    )
    assert [(e.cursor, e.type) for e in await session.history(limit=len(log))] == [
        (e.cursor, e.type) for e in log
    ]
    assert new.current_turn == 2 and "erased" in check_window(new)[1].text
    assert (await elsewhere.snapshot(3)).messages[1].erased
    assert (await session.erase("m"), (await session.snapshot()).seq) == (0, new.seq)


@pytest.mark.embedded
@pytest.mark.parametrize("how", ["removed", "rewound", "reset", "withdrawn", "queued", "dropped"])
async def test_a_message_that_is_not_in_the_transcript_can_be_erased(session, how):
    if how in ("withdrawn", "queued"):
        await session.send(Message.user(SECRET, id="m"))
    elif how == "dropped":
        async with session.turn() as turn:
            with pytest.raises(KeyError):
                async with turn.reply(id="m") as reply:
                    await reply.start_call("t")
                    await reply.arguments(SECRET)
                    raise KeyError
    else:
        await tell(session)
    leave = {
        "removed": session.remove_message,
        "rewound": lambda id: session.rewind(id, drop=True),
        "reset": lambda id: session.reset(),
        "withdrawn": session.withdraw,
    }
    if how in leave:
        await leave[how]("m")
    assert await session.erase("m") == 1
    assert not (await check_clean(session)).inbox


async def test_a_call_and_its_result_leave_every_tool_event(session):
    async def tool(password):
        await current_tool().progress(f"trying {password}")
        return f"{password} works"

    await session.add_message(Message.user("log in"))
    await session.set_permissions(mode="ask")
    async with session.turn() as turn:
        async with turn.reply(id="m") as reply:
            await reply.thinking(SECRET)
            await reply.start_call("login")
            for piece in ('{"password": "', SECRET[:6], SECRET[6:], '"}'):
                await reply.arguments(piece)
        (call,) = reply.tool_calls
        await turn.approve(call, remember=True, input={"password": SECRET + "!"})
        await turn.run_tool(call, tool)
    await session.finish_tool(call, f"late {SECRET}")
    await session.erase("m")
    assert (await session.snapshot()).messages[-1].tool_results[0].text == f"{SECRET}! works"
    await session.erase((await session.snapshot()).messages[-1].id)
    assert statuses(await check_clean(session)) == {"login": "success"}
    again = Message.assistant([ToolUseBlock("login", {"password": p}) for p in (SECRET + "!", "x")])
    async with session.turn() as turn:
        await turn.add_message(again)
        with anyio.fail_after(10):  # The remembered approval still holds, for that call alone.
            await turn.run_tool(again.tool_calls[0], tool)
        with anyio.move_on_after(0.05) as wait:
            await turn.run_tool(again.tool_calls[1], tool)
        assert wait.cancelled_caught


@pytest.mark.embedded
async def test_an_erased_approval_names_no_argument_and_does_not_approve_its_own_hash(session):
    await session.set_permissions(rules=[Rule("ask")])
    await session.add_message(message := Message.assistant([ToolUseBlock("t", {SECRET: 1})]))
    await session.approve(message.tool_calls[0], remember=True)
    await session.erase(message.id)
    forged = (await check_clean(session)).permissions.rules[1].arguments
    async with session.turn() as turn:
        await turn.add_message(message := Message.assistant([ToolUseBlock("t", forged)]))
        with anyio.move_on_after(0.05):
            await turn.submit_tool(message.tool_calls[0])
    assert [call.status for call in (await session.snapshot()).open_calls] != ["submitted"]


@pytest.mark.embedded
@pytest.mark.parametrize("then_reset", [False, True])
async def test_a_tool_that_outlives_the_erasure_brings_nothing_back(session, then_reset):
    def tool(password):
        release.wait(30)
        return password

    release = threading.Event()
    async with session.turn() as turn:
        await turn.run_tool(*await asked(turn, "t", password=SECRET), tool, timeout=0.01)
    await session.erase((await session.snapshot()).messages[1].id)
    if then_reset:
        await session.reset()
    release.set()
    await eventually(lambda: events(session, "late_tool_result"))
    await check_clean(session)


@pytest.mark.embedded
async def test_an_erased_call_never_runs_and_its_run_goes_on(target, session):
    tool = Counted()
    await session.set_permissions(mode="ask")
    async with working(target, Model({"t": tool})):
        await say(session, "use t")
        state = await reached(session, lambda state: state.status == "waiting")
        await session.erase(state.messages[-1].id)
        assert texts(await answered(session))[-2:] == ["not_run", "re: use t"]
    assert not tool.inputs


@pytest.mark.embedded
async def test_only_the_summaries_that_cover_it_go_and_their_cost_stays(session):
    def summarise(messages):
        return Message.assistant(" ".join(m.text for m in messages), usage=Usage(output_tokens=1))

    await session.add_message(Message.user("early"))
    await tell(session)
    await session.compact(summarise, keep=1)
    for text in ("a", "b"):
        await session.add_message(Message.user(text))
        await session.compact(summarise, keep=1)
    await session.add_message(
        Message.assistant([OpaqueBlock("compaction", extra={"content": SECRET}), "c"])
    )
    assert await session.erase("m") == 4
    state = await check_clean(session)
    assert (state.summary.text, state.usage.output_tokens, state.messages[-1].text) == (
        "early",
        3,
        "c",
    )
    await session.compact(summarise, keep=1)
    assert await session.erase("m") == 0


@pytest.mark.embedded
async def test_a_summary_that_was_being_written_is_not_kept(bus, session):
    async def summarise(messages):
        await session.erase("m")
        return SECRET

    await tell(session)
    assert await session.compact(summarise, keep=0) is None
    await check_clean(session)


async def test_erasing_waits_for_the_turn_and_takes_its_whole_reply(bus, session, elsewhere):
    async def run():
        async with session.turn() as turn, turn.reply(id="m") as reply:
            with pytest.raises(ReentrantError):
                await session.erase("m")
            await gate()
            await reply.text(SECRET)

    async def erase():
        done.append(await elsewhere.erase("m"))

    gate, done = Gate(), []
    await session.add_message(Message.user("hi"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await gate.reached.wait()
        tasks.start_soon(erase)
        await anyio.sleep(0.1)
        assert not done
        gate.open()
    assert done == [1] and (await check_clean(session)).messages[-1].erased


async def test_writers_that_race_an_erasure_lose_nothing(session, elsewhere):
    async def write():
        for n in range(40):
            await elsewhere.add_message(Message.user(str(n)))

    for id in "abc":
        await tell(session, id)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write)
        for id, by in zip("abc", (session, elsewhere, session), strict=True):
            tasks.start_soon(by.erase, id)
    for by in (session, elsewhere):
        assert [m.text for m in (await check_clean(by)).messages[3:]] == list(map(str, range(40)))


@pytest.mark.embedded
async def test_erasing_by_time_tells_two_uses_of_an_id_apart(session):
    long_ago = datetime.now(UTC) - timedelta(days=9)
    await tell(session)
    await session.reset()
    cutoff = datetime.now(UTC)
    await session.add_message(Message.user(SECRET, timestamp=long_ago))
    await session.add_message(Message.user("new", id="m"))
    assert await session.erase(before=cutoff) == 2
    assert [message.text for message in (await check_clean(session)).messages] == ["", "new"]


async def test_max_age_erases_in_the_background_without_moving_a_session(target, bus, session):
    await tell(session)
    await bus.session("newer").set_variable("k", 1)
    before = await session.info()
    async with StateBus(target, max_age=0.3):
        await reached(session, lambda state: state.messages[0].erased)
        assert (await session.info()).updated_at == before.updated_at
        assert [info.id for info in await bus.sessions()] == ["newer", "s"]
        await tell(session, "again")
        await reached(session, lambda state: state.messages[1].erased)
    await check_clean(session)


async def test_closing_ends_a_sweep_quietly_and_the_next_bus_finishes_it(tmp_path, caplog):
    begun, path, ids = anyio.Event(), tmp_path / "chat.db", [str(n) for n in range(60)]
    async with StateBus(path) as bus:
        for id in ids:
            await tell(bus.session(id))
    async with StateBus(path, max_age=0.01, lease=1) as bus:
        bus.subscribe(lambda notice: begun.set(), ContentErased)
        await begun.wait()
    assert not caplog.messages
    async with StateBus(path, max_age=0.01, lease=1) as bus:
        for id in ids:
            await reached(bus.session(id), lambda state: state.messages[0].erased)


@pytest.mark.embedded
async def test_every_session_of_one_user_goes_in_one_call(bus):
    for n in range(120):
        await bus.session(str(n)).set_metadata(user=n % 60 == 0)
    with pytest.raises(InvalidValueError, match="where"):
        await bus.delete_sessions({})
    assert len(await bus.delete_sessions(where={"user": False})) == 118
    assert {info.id for info in await bus.sessions()} == {"0", "60"}


@pytest.mark.embedded
async def test_bad_requests_are_refused(session):
    await tell(session)
    for arguments in (
        {},
        {"message_id": "m", "before": datetime.now(UTC)},
        {"before": datetime.now()},
    ):
        with pytest.raises(InvalidValueError, match="before"):
            await session.erase(**arguments)
    with pytest.raises(NotFoundError, match="never had"):
        await session.erase("other")


async def test_a_store_that_cannot_rewrite_its_records_is_refused(loop_name):
    class Encrypting(MemoryStore):
        async def read(self, *args):
            return await super().read(*args)

    for store in (Tapped, Encrypting):
        async with StateBus(store()) as bus:
            await tell(bus.session("s"))
            with pytest.raises(SetupError, match=r"rewrite\(\)"):
                await bus.session("s").erase("m")
        with pytest.raises(SetupError, match=r"rewrite\(\)"):
            await StateBus(store(), max_age=1).__aenter__()


async def test_a_commit_whose_answer_was_lost_erases_once(loop_name):
    class Flaky(MemoryStore):
        calls = 0

        async def rewrite(self, *args):
            stored, self.calls = await super().rewrite(*args), self.calls + 1
            if self.calls == 1:
                raise CommitUnknownError("lost")
            return stored

    async with StateBus(Flaky()) as bus:
        await tell(bus.session("s"))
        assert await bus.session("s").erase("m") == 1
        assert (await check_clean(bus.session("s"))).seq == 2


@pytest.mark.embedded
async def test_an_erasure_reaches_a_copy_that_is_brought_up_to_date(bus, session):
    await session.send(Message.user(SECRET, id="m"))
    await bus.session("old").restore(await session.history())
    await session.erase("m")
    for copy in ("old", "new"):
        await bus.session(copy).restore(map(Event.from_dict, await dump(session)))
        assert seqs(await bus.session(copy).history()) == seqs(await session.history())
        await check_clean(bus.session(copy))
    assert not await session.send(Message.user(SECRET, id="m"))
