"""What holds for the files of every app."""

import re
from datetime import datetime
from pathlib import Path

import pytest

from statebus import StateBus
from statebus.formats.files import import_file
from statebus.formats.files._readers import READERS
from tests.formats.files.apps import FILES, TIME
from tests.formats.files.support import OUTLINE, lines, outline, read_clean, requests, save

each_app = pytest.mark.parametrize("app", FILES)


@each_app
@pytest.mark.parametrize("as_lines", [False, True])
def test_each_app_gives_the_same_conversation(tmp_path, app, as_lines):
    found = read_clean(save(tmp_path, lines(*FILES[app]) if as_lines else FILES[app]))
    assert (found.id, found.format, outline(found.messages)) == ("chat-1", app, OUTLINE)
    assert found.messages[-1].timestamp == datetime.fromisoformat(TIME)


@each_app
@pytest.mark.parametrize("length", [3, 4])
def test_no_provider_is_sent_what_is_the_apps_own(tmp_path, app, length):
    sent = requests(read_clean(save(tmp_path, FILES[app])).messages[:length])
    assert (sent.count("Weather in"), "PRIVATE" in sent) == (4, False)


@each_app
@pytest.mark.anyio
async def test_a_strict_import_answers_every_call_and_is_done_once(tmp_path, app):
    path = save(tmp_path, FILES[app])
    async with StateBus() as bus:
        reports = [await import_file(bus, path, strict=True) for _ in range(2)]
        state = await bus.session("chat-1").snapshot()
    assert [(report.added, report.problems) for report in reports] == [(4, 0), (0, 0)]
    assert (outline(state.messages), list(state.open_calls)) == (OUTLINE, [])


def test_the_manual_lists_exactly_the_apps_that_are_read_and_tested():
    page = (Path(__file__).parents[3] / "docs" / "guides" / "importing.md").read_text("utf-8")
    listed = re.findall(r"^\| [^|]+ \| `(\w+)` \|", page.partition("## Apps")[2], re.MULTILINE)
    # test_agents_sdk.py has the SDK write its file.
    assert {*listed} == {reader.format for reader in READERS} == {*FILES, "openai_agents"}
