"""Where an app compacted a conversation, its session is compacted too."""

import pytest

from statebus import Message, MessageWindow
from statebus.formats.files import import_file
from tests.formats.files.apps import (
    CALL_ITEM,
    FILES,
    GEMINI_HEADER,
    codex_row,
    codex_says,
    gemini_row,
)
from tests.formats.files.apps import claude_code_row as row
from tests.formats.files.support import OUTLINE, lines, outline, save

pytestmark = [pytest.mark.anyio, pytest.mark.embedded]
FIRST, SECOND = "<state_snapshot>One", "<state_snapshot>Two"
TEXTS = ["q1", "a1", "q2", "a2", "q3"]
ROLES = {"q": "user", "a": "assistant"}


def boundary(uuid, before, **more):
    links = {"uuid": uuid, "parentUuid": None, "logicalParentUuid": before, "sessionId": "chat-1"}
    return {"type": "system", "subtype": "compact_boundary"} | links | more


def spoken(text, parent):
    return row(text, parent, ROLES[text[0]], text)


def gemini_says(text):
    return gemini_row(text, "gemini" if text[0] == "a" else "user", text)


CLAUDE_CODE = [
    *(spoken("q1", None), spoken("a1", "q1")),
    *(boundary("b1", "a1"), row("s1", "b1", "user", FIRST, isCompactSummary=True)),
    *(spoken("q2", "s1"), spoken("a2", "q2")),
    *(boundary("b2", "a2"), row("s2", "b2", "user", SECOND, isCompactSummary=True)),
    spoken("q3", "s2"),
]
LOGS = {
    "claude_code": CLAUDE_CODE,
    "codex": [
        codex_row("session_meta", id="chat-1"),
        *(
            codex_row("compacted", message=text)
            if text[0] == "<"
            else codex_says(ROLES[text[0]], text)
            for text in ("q1", "a1", FIRST, "q2", "a2", SECOND, "q3")
        ),
    ],
    "gemini_cli": [
        *(GEMINI_HEADER, gemini_says("q1"), gemini_says("a1")),
        {"$set": {"messages": [gemini_says(FIRST)]}},
        *(gemini_says("q2"), gemini_says("a2")),
        {"$set": {"messages": [gemini_says(SECOND)]}},
        gemini_says("q3"),
    ],
}


async def texts(bus):
    """Return the texts of the transcript, and those of a window."""
    state = await bus.session("chat-1").snapshot()
    return [
        [m.text for m in messages] for messages in (state.messages, MessageWindow().select(state))
    ]


async def summaries(bus):
    events = await bus.session("chat-1").history()
    return [event.summary.text for event in events if event.type == "compacted"]


@pytest.mark.parametrize("app", LOGS)
@pytest.mark.parametrize("delay", [None, 0])
async def test_the_transcript_is_whole_and_the_window_starts_at_the_summary(
    bus, tmp_path, app, delay
):
    path = save(tmp_path, lines(*LOGS[app]))
    reports = [await import_file(bus, path, strict=True, delay=delay) for _ in range(2)]
    assert [(report.added, report.problems) for report in reports] == [(5, 0), (0, 0)]
    assert (await texts(bus), await summaries(bus)) == ([TEXTS, [SECOND, "q3"]], [FIRST, SECOND])


@pytest.mark.parametrize("app", LOGS)
async def test_importing_after_every_line_gives_the_same_session(bus, tmp_path, app):
    for end in [*range(2, len(LOGS[app]) + 1), 4, 6]:
        await import_file(bus, save(tmp_path, lines(*LOGS[app][:end])), strict=True)
    assert (await texts(bus), await summaries(bus)) == ([TEXTS, [SECOND, "q3"]], [FIRST, SECOND])


@pytest.mark.parametrize("imported_before", [False, True])
async def test_messages_that_claude_code_kept_stay_in_the_window(bus, tmp_path, imported_before):
    rows = [spoken(text, parent) for parent, text in zip([None, *TEXTS], TEXTS[:4], strict=False)]
    if imported_before:
        await import_file(bus, save(tmp_path, lines(*rows)))
    kept = boundary("b", "a2", compactMetadata={"preservedSegment": {"headUuid": "q2"}})
    rows += [kept, row("s", "b", "user", FIRST, isCompactSummary=True), spoken("q3", "s")]
    await import_file(bus, save(tmp_path, lines(*rows)), strict=True)
    assert await texts(bus) == [TEXTS, [FIRST, "q2", "a2", "q3"]]


async def test_messages_that_gemini_cli_kept_stay_in_the_window(bus, tmp_path):
    patch = {"$patch": {"removeIds": ["q1", "a1"], "orderIds": [FIRST, "q2", "a2"]}}
    rows = GEMINI_HEADER, *map(gemini_says, [*TEXTS[:4], FIRST]), patch, gemini_says("q3")
    await import_file(bus, save(tmp_path, lines(*rows)), strict=True)
    assert await texts(bus) == [TEXTS, [FIRST, "q2", "a2", "q3"]]


async def test_a_summary_in_a_run_of_tools_leaves_the_last_call_with_its_result(bus, tmp_path):
    rows = [*FILES["claude_code"][:4], boundary("b", "3")]
    rows += [row("s", "b", "user", FIRST, isCompactSummary=True), spoken("a1", "s")]
    await import_file(bus, save(tmp_path, lines(*rows)), strict=True)
    window = MessageWindow().select(await bus.session("chat-1").snapshot())
    assert outline(window) == [("user", FIRST), *OUTLINE[1:3], ("assistant", "a1")]


async def test_a_summary_that_can_cover_nothing_is_reported(bus, tmp_path):
    open_call = codex_row("response_item", **CALL_ITEM)
    first, second = (codex_row("compacted", message=text) for text in (FIRST, SECOND))
    path, problems = save(tmp_path, lines(*LOGS["codex"][:2], first, open_call, second)), []
    await import_file(bus, path, on_problem=problems.append)
    assert [problem.text for problem in problems] == [
        "skipped a summary that covers no new message"
    ]
    assert await summaries(bus) == [FIRST]


async def test_a_summary_with_nothing_before_it_is_a_message(bus, tmp_path):
    await import_file(bus, save(tmp_path, lines(*CLAUDE_CODE[6:])), strict=True)
    assert await texts(bus) == [[SECOND, "q3"]] * 2


async def test_a_session_that_holds_a_summary_as_a_message_is_continued(bus, tmp_path):
    for message in Message.user("q1"), Message.assistant("a1"), Message.user(FIRST):
        await bus.session("chat-1").add_message(message)
    await import_file(bus, save(tmp_path, lines(*CLAUDE_CODE)), strict=True)
    assert await texts(bus) == [["q1", "a1", FIRST, "q2", "a2", "q3"], [SECOND, "q3"]]


async def test_the_sessions_own_summary_is_left_alone(bus, tmp_path):
    path = save(tmp_path, lines(*CLAUDE_CODE))
    await import_file(bus, path)
    await bus.session("chat-1").compact(lambda messages: "Ours", keep=0)
    assert (await import_file(bus, path)).problems == 0
    assert await summaries(bus) == [FIRST, SECOND, "Ours"]
