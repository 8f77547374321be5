"""Opening a session skips the pieces of finished replies, and gives the same state."""

import sqlite3
import sys
import zlib
from contextlib import closing

import anyio
import pytest

from statebus import ImmutableState, Message, StateBus
from statebus._engine.storage import reader
from statebus._model.records import seal, unseal
from statebus.errors import CorruptLogError
from statebus.events import ReplyDelta
from tests.engine.support import folded, reopened

pytestmark = pytest.mark.anyio


async def converse(session, after_each_step):
    async with session.turn() as turn:
        await turn.add_message(Message.user("Hi", id="q"))
        async with turn.reply(provider="acme") as reply:
            await reply.thinking("Hm")
            await turn.set_variable("between", "pieces")
            await reply.start_call("look")
            await reply.arguments('{"for": 1}')
            await reply.usage({"input_tokens": 2**60, "output_tokens": 1})
            await after_each_step()
            await reply.end_call()
        await turn.run_tool(reply.tool_calls[0], lambda **_: "Found")
        await after_each_step()
        async with turn.reply():
            await after_each_step()
        async with turn.reply() as reply:
            for part in range(9):
                await reply.text("word ", part)
                await reply.usage({"output_tokens": part})
                await after_each_step()
    await session.rewind("q")


@pytest.mark.parametrize("page", [2, 7, 500])
async def test_every_point_of_a_log_opens_as_the_fold_of_its_events(durable, monkeypatch, page):
    monkeypatch.setattr(reader, "PAGE", page)
    monkeypatch.setattr(reader, "SHORT_LOG", page)
    async with StateBus(durable) as bus, StateBus(durable) as other:
        session = bus.session("s")

        async def compare():
            state = await session.snapshot()
            assert await reopened(durable) == await other.session("s").snapshot() == state

        await converse(session, compare)
        state = ImmutableState("s")
        for event in await session.history():
            state = state.apply(event)
            assert await other.session("s").snapshot(seq=event.seq) == state


@pytest.mark.parametrize("spoil", ["a changed piece", "a piece in a message's place"])
async def test_damage_is_found_although_pieces_are_not_decoded(tmp_path, spoil):
    async def nothing():
        pass

    path = tmp_path / "chat.db"
    async with StateBus(path) as bus:
        await converse(bus.session("s"), nothing)
        log = await bus.session("s").history()
    assert await reopened(path) == folded("s", log)
    piece = next(event.seq for event in log if type(event) is ReplyDelta)
    with closing(sqlite3.connect(path)) as db, db:
        [(record,)] = db.execute("SELECT record FROM statebus_records WHERE seq = ?", (piece,))
        new = (record.replace(b"Hm", b"Ho"), piece) if spoil == "a changed piece" else (record, 2)
        db.execute("UPDATE statebus_records SET record = ? WHERE seq = ?", new)
    with pytest.raises(CorruptLogError, match=f"record {new[1]} is damaged"):
        await reopened(path)


@pytest.mark.parametrize("bad", [{"role": "robot"}, {"content": [{"type": "text", "text": 5}]}])
async def test_check_finds_a_bad_value_behind_a_matching_checksum(tmp_path, bad):
    path = tmp_path / "chat.db"
    async with StateBus(path) as bus:
        await bus.session("s").add_message(Message.user(["Hi", "there"]))
    with closing(sqlite3.connect(path)) as db, db:
        [(record,)] = db.execute("SELECT record FROM statebus_records")
        data = unseal(record, 1)
        data[2] |= bad
        db.execute("UPDATE statebus_records SET record = ?", (seal(data, 1),))
    command = [sys.executable, "-m", "statebus", "check", "--store", str(path)]
    done = await anyio.run_process(command, check=False)
    assert done.returncode == 1
    assert f"record 1 is damaged ({'role' if 'role' in bad else 'text'}:" in done.stdout.decode()


@pytest.mark.parametrize(
    "runs",
    [None, [[1]], [["a", 2]], [[5, 3]], [[3, 4], [1, 2]], [[1, 2**40]], [[0, 1]], [[1, 2.5]]],
)
async def test_a_malformed_checkpoint_behind_a_matching_checksum_is_ignored(tmp_path, runs, caplog):
    async with StateBus(path := tmp_path / "chat.db") as bus:
        session = bus.session("s")
        await session.update(lambda state: [state.set_variable(f"v{n}", n) for n in range(1100)])
        state = await session.snapshot()
        log_id = state.cursor.partition(".")[0]
        await bus.store.write_checkpoint("s", log_id, seal([log_id, 1100, 0, runs], 0))
    assert await reopened(path) == state
    assert "damaged checkpoint" in caplog.text


@pytest.mark.parametrize("header", [b"[]", b"{", b'{"type": "text", "text": "x"}'])
async def test_an_attachment_with_a_malformed_header_is_named_as_damaged(header):
    async with StateBus() as bus:
        await bus.store.write_chunk("s", "a" * 32, 0, zlib.crc32(header, 0).to_bytes(4) + header)
        with pytest.raises(CorruptLogError, match="part 0 of attachment"):
            await bus.session("s").read_attachment("a" * 32)
