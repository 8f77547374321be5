import asyncio
import threading

import pytest

from statebus import Message, StateBus
from statebus.errors import ConflictError, FormatError, InvalidValueError
from statebus.formats import anthropic, openai_chat, openai_responses
from statebus.formats.files import import_file
from statebus.formats.files._reading import Reading
from statebus.values import load_json
from tests.formats.files.support import CHAT, OUTLINE, assistant, lines, outline, save, user

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]


async def stored(bus):
    return {
        info.id: outline((await bus.session(info.id).snapshot()).messages)
        async for info in bus.sessions()
    }


async def test_importing_again_adds_only_what_the_file_has_gained(bus, tmp_path):
    path = save(tmp_path, lines({"messages": CHAT[:2]}) + '{"messages": [{"ro', "a.jsonl")
    first = await import_file(bus, path)
    assert (first.sessions, first.added, first.problems) == (("a-1",), 2, 1)
    save(tmp_path, lines({"messages": CHAT}, {"messages": CHAT}), "a.jsonl")
    assert [(await import_file(bus, path)).added for _ in range(2)] == [6, 0]
    assert await stored(bus) == {"a-1": OUTLINE, "a-2": OUTLINE}


async def test_messages_that_repeat_are_all_kept(bus, tmp_path):
    for count in 2, 3, 3:
        await import_file(bus, save(tmp_path, [user("again")] * count))
    assert await stored(bus) == {"chat": [("user", "again")] * 3}


async def test_a_session_that_went_on_is_left_as_it_is(bus, tmp_path):
    path = save(tmp_path, CHAT)
    await import_file(bus, path)
    await bus.session("chat").add_message(Message.user("Thanks"))
    assert (await import_file(bus, path)).added == 0
    assert await stored(bus) == {"chat": [*OUTLINE, ("user", "Thanks")]}


async def test_different_files_of_one_name_never_mix(bus, tmp_path):
    ends = [["Sun."], ["Snow."], ["Snow.", "a"], ["Snow.", "b"]]
    files = [[*CHAT[:3], *map(assistant, end)] for end in ends]
    paths = [save(tmp_path, data, f"{n}/chat.json") for n, data in enumerate(files)]
    problems = []
    ids = [(await import_file(bus, p, on_problem=problems.append)).sessions[0] for p in paths]
    sessions = await stored(bus)
    assert (len(sessions), ids[1]) == (3, ids[2])
    for n in 0, 2, 3:
        assert sessions[ids[n]] == [*OUTLINE[:3], *(("assistant", text) for text in ends[n])]
    assert problems[0].text == (
        f"session 'chat' differs from this at message 4, so this is session {ids[1]!r}"
    )
    assert [(await import_file(bus, path)).added for path in paths] == [0] * 4


async def test_a_session_with_no_messages_is_not_taken_over(bus, tmp_path):
    await bus.session("chat").set_variable("owner", "ann")
    report = await import_file(bus, save(tmp_path, CHAT))
    assert await stored(bus) == {"chat": [], report.sessions[0]: OUTLINE}


@pytest.mark.parametrize("options", [{"strict": True}, {"session_id": "chat"}])
async def test_a_changed_file_is_refused_when_its_session_is_fixed(bus, tmp_path, options):
    await import_file(bus, save(tmp_path, CHAT))
    with pytest.raises(ConflictError, match="differs from this at message 1"):
        await import_file(bus, save(tmp_path, [user("Other"), *CHAT]), **options)
    assert await stored(bus) == {"chat": OUTLINE}


async def test_a_refused_file_stores_nothing(bus, tmp_path):
    path = save(tmp_path, lines(*[CHAT] * 200) + "{", "a.jsonl")
    with pytest.raises(FormatError, match="line 201"):
        await import_file(bus, path, strict=True)
    with pytest.raises(InvalidValueError, match="several conversations"):
        await import_file(bus, path, session_id="one")
    assert not await bus.sessions()


async def test_a_log_of_growing_requests_is_one_session(bus, tmp_path):
    requests = [{"thread_id": "t", "model": "m", "messages": CHAT[:n]} for n in (1, 3, 4)]
    await import_file(bus, save(tmp_path, lines(*requests)), strict=True)
    assert await stored(bus) == {"t": OUTLINE}
    assert (await bus.session("t").info()).metadata == {"model": "m"}


async def a_log(length, session_id="s"):
    async with StateBus() as other:
        session = other.session(session_id)
        for message in openai_chat.from_request(CHAT):
            await session.add_message(message)
        await session.update(lambda s: [s.set_variable("n", 2**70 + n) for n in range(length - 5)])
        return await session.history()


def save_log(folder, events):
    return save(folder, lines(*(event.to_dict() for event in events)), "log.jsonl")


async def test_a_log_comes_back_exactly_and_can_grow(bus, tmp_path):
    events = await a_log(1100)
    added = [(await import_file(bus, save_log(tmp_path, events[:n]))).added for n in (2, None, 9)]
    assert added == [2, 2, 0]
    assert await bus.session("s").history() == events


async def test_another_log_of_the_same_id_goes_beside_the_first(bus, tmp_path):
    first, second = await a_log(6), await a_log(1100)
    path = save_log(tmp_path, first + second)
    for _ in range(2):
        report = await import_file(bus, path)
        assert (len(report.sessions), report.problems) == (2, 1)
    assert await bus.session("s").history() == first
    assert (await bus.session(report.sessions[1]).info()).cursor == second[-1].cursor


async def test_a_log_stops_at_a_gap_and_says_so(bus, tmp_path):
    events, problems = await a_log(9), []
    await import_file(bus, save_log(tmp_path, events[:5] + events[6:]), on_problem=problems.append)
    assert await bus.session("s").history() == events[:5]
    assert [(p.line, "event 6 is missing" in p.text) for p in problems] == [(6, True)]
    with pytest.raises(FormatError, match="event 8 is not next"):
        await import_file(bus, save_log(tmp_path, events[7:]))


@pytest.mark.parametrize(
    ("folder", "format"),
    [
        ("anthropic", anthropic),
        ("openai-chat", openai_chat),
        ("openai-responses", openai_responses),
    ],
)
async def test_every_sample_history_imports_and_round_trips(bus, samples, folder, format):
    paths = sorted((samples / folder).glob("*.json"))
    assert paths
    for path in paths:
        (session_id,) = (await import_file(bus, path, strict=True)).sessions
        messages = (await bus.session(session_id).snapshot()).messages
        direct = format.from_request(load_json(path.read_bytes()))
        assert format.to_request(messages) == format.to_request(direct), path.name


async def test_the_sample_transcripts_import(bus, samples):
    folder, problems = samples / "claude-code", []
    (session_id,) = (await import_file(bus, folder / "cclog-headless.jsonl", strict=True)).sessions
    calls = (await bus.session(session_id).snapshot()).tool_calls
    assert [record.status for record in calls.values()] == ["finished"] * 9
    assert (await import_file(bus, folder / "simonw-sample.jsonl", strict=True)).added == 7
    report = await import_file(bus, folder / "cclog-edge-cases.jsonl", on_problem=problems.append)
    assert (report.added, [problem.line for problem in problems]) == (12, [10, 11, 13, 14, 15, 16])


@pytest.mark.parametrize("strict", [False, True])
def test_a_task_that_is_cancelled_while_the_file_is_read_ends_as_cancelled(
    tmp_path, monkeypatch, strict
):
    inside, go_on, closed = threading.Event(), threading.Event(), threading.Event()

    def slowly(self):
        inside.set()
        go_on.wait(30)
        closed.set()
        yield from ()

    async def cancel_an_import():
        async with StateBus() as bus:
            task = asyncio.create_task(import_file(bus, save(tmp_path, CHAT), strict=strict))
            await asyncio.to_thread(inside.wait, 30)
            task.cancel()
            await asyncio.wait([task])
            go_on.set()
            assert task.cancelled()

    monkeypatch.setattr(Reading, "conversations", slowly)
    asyncio.run(cancel_an_import())
    assert closed.wait(30)
