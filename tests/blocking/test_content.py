"""Attachments and erasure, from a thread."""

import io
import time
from datetime import UTC, datetime

import pytest

from statebus import Message, Snapshot
from statebus.blocking import StateBus
from statebus.errors import InvalidValueError, NotFoundError, ReentrantError
from statebus.events import ContentErased

DATA = bytes(range(256)) * 9000


@pytest.fixture
def bus():
    with StateBus() as bus:
        yield bus


def test_every_kind_of_content_comes_back_whole(bus, tmp_path):
    session, path = bus.session("a"), tmp_path / "scan.png"
    path.write_bytes(DATA)
    first = session.attach(DATA)
    with path.open("rb") as file:
        sources = [path, str(path), file, io.BytesIO(DATA), [DATA[:5], b"", DATA[5:]]]
        blocks = [first, *map(session.attach, [*sources, session.stream_attachment(first)])]
    assert [block.name for block in blocks] == [None, *["scan.png"] * 3, None, None, None]
    assert blocks[3].media_type == "image/png"
    for block in blocks:
        assert session.read_attachment(block) == DATA
        assert session.find_attachment(block.id) == block
    assert [len(piece) for piece in session.stream_attachment(first)] == [2**20, 2**20, 206848]


def test_a_turn_attaches_and_loads(bus):
    with bus.session("a").turn() as turn:
        block = turn.attach(iter([b"Buy ", b"tea"]), name="list.txt")
        turn.add_message(Message.user([block]))
        (loaded,) = turn.load_attachments(turn.snapshot().messages)
    assert loaded.attachments[0].data == b"Buy tea"
    assert bus.session("a").attachments() == [block]
    with pytest.raises(NotFoundError, match="has no attachment"):
        next(bus.session("b").stream_attachment(block))


@pytest.mark.parametrize("content", [5, ["text"], [None], io.StringIO("text"), io.StringIO()])
def test_content_that_is_not_bytes_is_refused(bus, content):
    with pytest.raises(InvalidValueError, match=r"content: expected .*bytes"):
        bus.session("a").attach(content)


def test_an_iterables_own_error_reaches_the_caller(bus):
    def pieces():
        yield b"half"
        raise OSError("the disk went")

    with pytest.raises(OSError, match="the disk went"):
        bus.session("a").attach(pieces())


def test_erasing_reaches_feeds_and_is_refused_inside_a_turn(bus):
    session = bus.session("a")
    session.add_message(Message.user("hunter2", id="m"))
    with session.turn(), pytest.raises(ReentrantError, match="would wait on itself"):
        session.erase("m")
    with session.follow() as feed, session.watch(lambda s: s.messages[0].text) as texts:
        assert next(feed).state.messages[0].text == next(texts) == "hunter2"
        assert session.erase("m") == 1
        notice, fresh = next(feed), next(feed)
        assert (type(notice), type(fresh), next(texts)) == (ContentErased, Snapshot, "")
    assert fresh.state.messages[0].erased
    session.add_message(Message.user("Later"))
    assert session.erase(before=datetime.now(UTC)) == 1


def test_deleting_one_users_sessions(bus):
    for id, user in zip("abc", "xxy", strict=True):
        bus.session(id).set_metadata(user=user)
    assert sorted(bus.delete_sessions({"user": "x"})) == ["a", "b"]
    assert [info.id for info in bus.sessions()] == ["c"]


def test_old_messages_and_unused_uploads_go():
    with StateBus(max_age=0.2, upload_ttl=0.2) as bus:
        session = bus.session("a")
        session.add_message(Message.user("Old"))
        block, deadline = session.attach(b"unused"), time.monotonic() + 30
        with session.watch(lambda state: state.messages[0].erased) as erased:
            assert any(erased)
        with pytest.raises(NotFoundError, match="has no attachment"):
            while time.monotonic() < deadline:
                session.find_attachment(block.id)
                time.sleep(0.02)
