"""A fork or a reused id must not bring back, run or hand out what it should not."""

import anyio
import pytest

from statebus import Message, StateBus, ToolUseBlock, current_tool
from statebus.errors import ConflictError, DuplicateMessageError, InvalidValueError, NotFoundError
from statebus.plugins import Worker

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("how", ["fork", "restore"])
async def test_a_copy_from_before_an_erasure_never_runs_the_erased_call(bus, how):
    session, ran = bus.session("s"), []
    await session.add_message(Message.user("Tidy up"))
    await session.add_message(Message.assistant([ToolUseBlock("rm", {"glob": "*.tmp"})], id="m"))
    await session.erase("m")
    if how == "fork":
        assert not (await (await session.fork("copy", seq=2)).snapshot()).open_calls
    else:
        await bus.session("copy").restore(await session.history(limit=2))
    async with bus.session("copy").turn() as turn:
        window = await anext(turn.steps({"rm": lambda glob="*": ran.append(glob)}))
    assert not ran
    assert window[-1].tool_results[0].error_type == "not_run"


@pytest.mark.parametrize("is_race", [False, True])
async def test_a_refused_fork_gives_its_target_none_of_the_files(bus, monkeypatch, is_race):
    alice, bob = bus.session("alice"), bus.session("bob")
    private, shared = await alice.attach(b"private"), await alice.attach(b"shared")
    await alice.add_message(Message.user([private, shared]))
    link = bus.store.link_files

    async def write_first(*args):
        monkeypatch.undo()
        await bob.add_message(Message.user([shared]))
        return await link(*args)

    if is_race:
        monkeypatch.setattr(bus.store, "link_files", write_first)
    else:
        await bob.add_message(Message.user([shared]))
    with pytest.raises(ConflictError, match="exists"):
        await alice.fork("bob")
    assert await bob.read_attachment(shared) == b"shared"
    with pytest.raises(NotFoundError):
        await bob.read_attachment(private)


@pytest.mark.parametrize("other", [b"", b"alice", b"other text", b"alice's and more"])
async def test_an_attachment_id_that_is_in_use_must_name_the_same_bytes(bus, other):
    alice, bob = bus.session("alice"), bus.session("bob")
    await alice.attach(b"alice's", id="file")
    for session in alice, bob:
        with pytest.raises(InvalidValueError, match="other content"):
            await session.attach(other, id="file")
    with pytest.raises(NotFoundError):
        await bob.read_attachment("file")
    assert await alice.read_attachment("file") == b"alice's"
    assert await bob.read_attachment(await bob.attach(b"alice's", id="file")) == b"alice's"


@pytest.mark.embedded
async def test_a_branch_cannot_come_back_while_one_of_its_ids_is_queued_or_streaming(bus):
    session = bus.session("s")
    await session.add_message(Message.user("Hi", id="q"))
    await session.add_message(Message.assistant("Old", id="r"))
    await session.rewind("q", drop=True)
    await session.send(Message.user("Hi", id="q"))
    with pytest.raises(DuplicateMessageError, match="'q'"):
        await session.switch_to("r")
    await session.withdraw("q")
    async with session.turn() as turn, turn.reply(id="r") as reply:
        await reply.text("New")
        for handle in turn, session:
            with pytest.raises(DuplicateMessageError, match="'r'"):
                await handle.switch_to("q")
    assert await bus.session("copy").restore(await session.history())


@pytest.mark.embedded
async def test_a_session_with_all_the_metadata_allowed_can_have_forks_and_children(bus):
    async def tool():
        await current_tool().child_session()

    session = bus.session("s")
    await session.set_metadata({f"key {n}": n for n in range(100)})
    await session.add_message(message := Message.assistant([ToolUseBlock("tool")]))
    async with session.turn() as turn:
        assert not (await turn.run_tool(message.tool_calls[0], tool)).is_error
    await (await session.fork("fork")).fork("another")
    assert len(await bus.sessions(where={"key 99": 99})) == 4


async def test_a_new_deny_rule_answers_the_call_that_a_run_waits_for(target):
    async def agent(turn):
        async for window in turn.steps({"rm": lambda: "Done"}):
            async with turn.reply() as reply:
                results = window[-1].tool_results
                await (reply.text(results[0].error_type) if results else reply.tool_call("rm"))

    async with StateBus(target, plugins=[Worker(agent)]) as bus:
        session = bus.session("s")
        await session.set_permissions(mode="ask")
        await session.send(Message.user("Go"))
        with anyio.fail_after(60):
            async with session.watch(lambda state: (state.status, state.turn_id)) as changes:
                while await anext(changes) != ("waiting", None):
                    pass
            await session.set_permissions(mode="deny")
            assert (await session.answered()).answer == "denied"
