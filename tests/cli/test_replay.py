import json
import re
import signal
from collections import Counter
from functools import reduce

from statebus import ImmutableState
from statebus.formats import openai_chat
from statebus.plugins import JsonlSink
from tests.cli.support import on_a_terminal, started, state_of, statebus, with_bus
from tests.formats.files.support import CHAT, OUTLINE, lines, outline, save, user

STORE = ("--store", "chat.db")


def test_twenty_real_conversations_are_stored_as_they_were_recorded(tmp_path, samples):
    path = samples / "openai-chat" / "taubench-20.jsonl"
    output = statebus(tmp_path, "replay", path, *STORE).stdout.splitlines()
    assert output[-1] == "Replayed 20 sessions: 610 message_added, 123 tool_executed"
    shown = [
        found for line in output if (found := re.match(r"\[.* tokens\] (\S+) #\d+ (\w+)", line))
    ]
    assert Counter(found[2] for found in shown) == {"message_added": 610, "tool_executed": 123}
    assert len({found[1] for found in shown[:100]}) == 20, "they run side by side"
    assert len((tmp_path / "chat.db.logs" / "events.log").read_text().splitlines()) == 733

    async def verify(bus):
        assert len(await bus.sessions()) == 20
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            session = bus.session(f"taubench-20-{number}")
            state, events = await session.snapshot(), await session.history()
            assert openai_chat.to_request(state.messages) == json.loads(line)
            assert reduce(ImmutableState.apply, events, ImmutableState(session.id)) == state
            assert await JsonlSink(tmp_path / "chat.db.logs").read(session.id) == events
            assert any(o.startswith(f"{session.id}: {state.token_count:,} tokens") for o in output)

    with_bus(tmp_path / "chat.db", verify)


def test_a_terminal_shows_a_live_panel_and_no_store_leaves_no_file(tmp_path):
    path = save(tmp_path, CHAT)
    shown = on_a_terminal(tmp_path, "replay", path, "--delay", 0.4)
    assert re.search(r"session.*system.*user.*assistant.*tokens", shown)
    assert "chat #1 message_added user: Weather" in shown
    assert shown.endswith("Replayed 1 session: 4 message_added, 1 tool_executed\r\n")
    assert list(tmp_path.iterdir()) == [path]


def test_a_replay_that_was_stopped_goes_on_where_it_was(tmp_path):
    path = save(tmp_path, CHAT)
    with started(tmp_path, "replay", path, "--delay", 600, *STORE) as replay:
        assert "#1 message_added" in replay.stdout.readline()
        replay.send_signal(signal.SIGINT)
        assert (replay.communicate(timeout=30), replay.returncode) == (("", ""), 130)
    assert "3 message_added" in statebus(tmp_path, "replay", path, *STORE).stdout
    assert outline(state_of(tmp_path / "chat.db", "chat").messages) == OUTLINE


def test_the_option_that_an_encoding_warning_names_works(tmp_path):
    path = save(tmp_path, lines(user("Привет")).encode("cp1251"))
    assert "--encoding" in statebus(tmp_path, "replay", path).stderr
    done = statebus(tmp_path, "replay", path, "--encoding", "cp1251")
    assert ("user: Привет" in done.stdout, done.stderr) == (True, "")
