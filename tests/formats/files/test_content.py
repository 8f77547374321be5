"""Importing attachments, and importing again over a session that has been erased."""

import base64
import json
import tracemalloc

import pytest

from statebus import Message, StateBus
from statebus.errors import FormatError, NotFoundError
from statebus.formats.files import import_file

pytestmark = pytest.mark.anyio
SECRET = "xq7zebracorn"
CHAT = [("user", "Hi"), ("assistant", "Hello"), ("user", SECRET), ("assistant", "Noted")]


def save(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def chat(path, messages):
    return save(
        path, [{"id": "alice", "messages": [{"role": r, "content": c} for r, c in messages]}]
    )


async def exported(*pieces, queued=False):
    async with StateBus() as bus:
        session = bus.session("alice")
        file = await session.attach(b"".join(pieces), id="f")
        await session.add_message(Message.user("Hi"))
        await (session.send if queued else session.add_message)(Message.user([file], id="oops"))
        lines, offset = [event.to_dict() for event in await session.history()], 0
    for piece in pieces:
        part = {"type": "attachment_part", "session_id": "alice", "file": file.to_dict()}
        lines.append(part | {"offset": offset, "data": base64.b64encode(piece).decode()})
        offset += len(piece)
    return lines


async def said(bus):
    return str([event.to_dict() for event in await bus.session("alice").history()])


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("pieces", [(b"",), (b"ab", b"cd")])
async def test_an_attachment_arrives_and_an_erased_one_stays_away(tmp_path, pieces, queued):
    path = save(tmp_path / "a.jsonl", await exported(*pieces, queued=queued))
    async with StateBus() as bus:
        assert (await import_file(bus, path, session_id="bob", strict=True)).sessions == ("bob",)
        session = bus.session("bob")
        assert await session.read_attachment("f") == b"".join(pieces)
        assert (await session.find_attachment("f")).name is None
        await session.erase("oops")
        events = await session.history()
        assert (await import_file(bus, path, session_id="bob")).added == 0
        assert await session.history() == events
        with pytest.raises(NotFoundError):
            await session.read_attachment("f")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda parts: [],
        lambda parts: parts[:2],
        lambda parts: parts[::2],
        lambda parts: [parts[0] | {"data": "?"}, *parts[1:]],
        lambda parts: [parts[0] | {"file": {"type": "file_ref", "id": "../x"}}, *parts[1:]],
    ],
)
async def test_an_attachment_that_is_not_whole_is_reported(tmp_path, spoil):
    lines, problems = await exported(b"ab", b"cd", b"ef"), []
    path = save(tmp_path / "a.jsonl", lines[:2] + spoil(lines[2:]))
    async with StateBus() as bus:
        with pytest.raises(FormatError, match="attachment"):
            await import_file(bus, path, strict=True)
        assert await bus.sessions() == []
        assert (await import_file(bus, path, on_problem=problems.append)).added == 2
        assert any("line 2: the file lacks all or part" in str(problem) for problem in problems)
        with pytest.raises(NotFoundError):
            await bus.session("alice").read_attachment("f")


async def test_a_large_attachment_is_never_whole_in_memory(tmp_path):
    path = save(tmp_path / "a.jsonl", await exported(*[bytes(2**20)] * 32))
    async with StateBus(tmp_path / "bus.db") as bus:
        tracemalloc.start()
        try:
            await import_file(bus, path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert len(await bus.session("alice").read_attachment("f")) == 2**25
    assert peak < 28 * 2**20


@pytest.mark.parametrize("erased", [2, 3])
async def test_a_file_that_has_grown_adds_only_what_is_new(tmp_path, erased):
    problems = []
    async with StateBus() as bus:
        await import_file(bus, chat(tmp_path / "a.json", CHAT))
        session = bus.session("alice")
        await session.erase((await session.snapshot()).messages[erased].id)
        path = chat(tmp_path / "a.json", [*CHAT, ("user", "More")])
        report = await import_file(bus, path, on_problem=problems.append)
        assert (report.sessions, report.added) == (("alice",), 1)
        assert CHAT[erased][1] not in await said(bus)
    assert "what session 'alice' has erased" in problems[0].text


async def test_a_message_that_was_removed_and_erased_does_not_return_to_its_session(tmp_path):
    path, problems = chat(tmp_path / "a.json", CHAT[:3]), []
    async with StateBus() as bus:
        await import_file(bus, path)
        session = bus.session("alice")
        last = (await session.snapshot()).messages[-1]
        await session.remove_message(last.id)
        await session.erase(last.id)
        (moved,) = (await import_file(bus, path, on_problem=problems.append)).sessions
        assert SECRET not in await said(bus) and moved in problems[0].text


async def test_a_summary_of_erased_text_does_not_return(tmp_path):
    def item(role, text):
        content = [{"type": "input_text" if role == "user" else "output_text", "text": text}]
        payload = {"type": "message", "role": role, "content": content}
        return {"type": "response_item", "payload": payload}

    lines = [{"type": "session_meta", "payload": {"id": "alice"}}, *(item(*one) for one in CHAT)]
    lines += [{"type": "compacted", "payload": {"message": SECRET}}, item("user", "More")]
    path = save(
        tmp_path / "a.jsonl", [line | {"timestamp": "2026-01-01T00:00:00Z"} for line in lines]
    )
    async with StateBus() as bus:
        await import_file(bus, path)
        state = await bus.session("alice").snapshot()
        assert SECRET in state.summary.text
        await bus.session("alice").erase(state.messages[2].id)
        assert (await import_file(bus, path)).sessions == ("alice",)
        assert SECRET not in await said(bus)
