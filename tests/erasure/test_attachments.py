"""Files beside the log: reading them, and how long they stay."""

import os

import pytest

from statebus import FileBlock, Message, StateBus
from statebus.errors import CorruptLogError, InvalidValueError, NotFoundError, SetupError
from tests.engine.support import Tapped, eventually
from tests.erasure.support import dump
from tests.loop.support import asked

pytestmark = pytest.mark.anyio

MIB = 2**20


async def share(session, data=b"secret bytes", id="m"):
    block = await session.attach(data, name="a.txt")
    await session.add_message(Message.user([block], id=id))
    return block


async def exists(bus, block):
    found = await bus.store.link_files("probe", [block.id])
    await bus.store.delete("probe")
    return bool(found)


@pytest.mark.parametrize("size", [0, 1, MIB, 2 * MIB + 1])
async def test_bytes_come_back_whole_and_stay_out_of_the_log(session, elsewhere, size):
    data = os.urandom(size)
    block = await share(session, data)
    assert (await elsewhere.snapshot()).messages[0].attachments == [block]
    assert await elsewhere.attachments() == [await elsewhere.find_attachment(block.id)] == [block]
    assert (block.size, await elsewhere.read_attachment(block)) == (size, data)
    assert all([len(chunk) <= MIB async for chunk in elsewhere.stream_attachment(block.id)])
    (loaded,) = await session.load_attachments((await session.snapshot()).messages)
    await session.add_message(loaded.replace(id="again"))
    assert loaded.attachments[0].data == data and len(str(await dump(elsewhere))) < 2000


@pytest.mark.embedded
async def test_a_path_and_a_stream_can_be_attached(session, tmp_path):
    async def pieces():
        for _ in range(30):
            yield b"x" * 100_000

    (tmp_path / "photo.PNG").write_bytes(b"png")
    photo, stream = await session.attach(tmp_path / "photo.PNG"), await session.attach(pieces())
    assert (photo.name, photo.media_type, photo.size) == ("photo.PNG", "image/png", 3)
    assert await session.read_attachment(stream) == b"x" * 3_000_000


@pytest.mark.embedded
async def test_bad_files_and_other_sessions_are_refused(bus, session, tmp_path):
    for content, options, cause in (
        ("some text", {}, "pass content as bytes"),
        (tmp_path, {}, "directory"),
        (7, {}, "content"),
        (b"", {"media_type": "text/html\r\nX: y"}, "media_type"),
        (b"", {"id": "../x"}, "id"),
    ):
        with pytest.raises(InvalidValueError, match=cause):
            await session.attach(content, **options)
    with pytest.raises(NotFoundError):
        await bus.session("other").read_attachment(await share(session))
    with pytest.raises(InvalidValueError, match="no attachment"):
        await session.add_message(Message.user([FileBlock("gone", media_type="text/plain")]))
    assert (await session.snapshot()).seq == 1


async def test_a_file_goes_with_the_last_session_that_refers_to_it(bus, session):
    block = await share(session)
    fork, quoting = await session.fork("fork"), bus.session("quoting")
    await quoting.send(Message.user([block]))
    await session.delete()
    assert await fork.read_attachment(block) == await quoting.read_attachment(block)
    await fork.delete()
    assert await exists(bus, block)
    await eventually(lambda: bus.store.expire(0, 10))
    assert not await exists(bus, block)


async def test_erasing_takes_a_file_that_no_other_message_has(bus, session):
    block = await share(session)
    await session.fork("fork")
    await session.add_message(Message.user([block], id="too"))
    await session.erase("m")
    assert await session.read_attachment(block) == b"secret bytes"
    await session.erase("too")
    assert not await exists(bus, block) and not await session.attachments()


async def test_only_uploads_that_no_message_ever_used_are_cleaned_up(target, bus, session):
    async def broken():
        yield b"x" * MIB
        raise KeyError

    used, unused = await share(session), await bus.session("none").attach(b"unused")
    await session.remove_message("m")
    with pytest.raises(KeyError):
        await session.attach(broken(), id="broken")

    async def is_tidy():
        return not await bus.store.loose_links(0, 10)

    async with StateBus(target, upload_ttl=0.05):
        await eventually(is_tidy)
    assert await session.read_attachment(used) and not await exists(bus, unused)
    assert await bus.store.read_chunk("s", "broken", 1) is None


@pytest.mark.embedded
async def test_steps_load_a_tool_s_file_and_mark_a_lost_one(session):
    async def tool():
        return [await session.attach(b"chart", media_type="image/png")]

    async with StateBus() as source:
        await share(source.session("s"))
        await session.restore(await source.session("s").history())
    async with session.turn() as turn:
        await asked(turn, "t")
        window = await anext(turn.steps({"t": tool}))
    assert "a.txt is no longer available" in window[0].text
    assert window[-1].attachments[0].data == b"chart"


@pytest.mark.embedded
async def test_a_damaged_part_is_named(bus, session):
    async with StateBus() as other:
        await other.session("s").attach(b"data", id="file")
        await bus.store.write_chunk("s", "file", 0, await other.store.read_chunk("s", "file", 0))
    await bus.store.write_chunk("s", "file", 1, b"not sealed")
    with pytest.raises(CorruptLogError, match="part 1 of attachment 'file'"):
        await session.read_attachment("file")


async def test_a_store_without_files_names_what_it_lacks(loop_name):
    async with StateBus(Tapped()) as bus:
        with pytest.raises(SetupError, match="write_chunk"):
            await bus.session("s").attach(b"data")
