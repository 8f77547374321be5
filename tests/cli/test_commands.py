import json
import re
import signal
import subprocess
import sys

import pytest

from statebus import Message
from statebus.formats import openai_chat
from tests.cli.support import (
    environment,
    json_lines,
    on_a_terminal,
    started,
    state_of,
    statebus,
    with_bus,
)
from tests.formats.files.support import CHAT, OUTLINE, lines, outline, save, user

STORE = ("--store", "chat.db")
NASTY = "a\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\u202eb [red]"


@pytest.fixture
def store(tmp_path):
    async def fill(bus):
        await bus.session("bob").set_metadata(user="bob")
        for message in openai_chat.from_request(CHAT):
            await bus.session("alice").add_message(message)

    with_bus(tmp_path / "chat.db", fill)
    return tmp_path / "chat.db"


def test_help_lists_every_command(tmp_path):
    listed = re.findall(r"^  ([a-z]+)  ", statebus(tmp_path, "--help").stdout, re.MULTILINE)
    names = "check copy demo erase export fork import ls pack replay rm search serve show"
    names += " subscribers tail upgrade usage"
    assert " ".join(listed) == names


def test_import_reports_problems_and_goes_on_past_a_bad_file(tmp_path):
    save(tmp_path, "a,b\n", "table.csv")
    save(tmp_path, lines(*CHAT) + '{"role": "us', "log.jsonl")
    done = statebus(tmp_path, "import", "table.csv", "log.jsonl", *STORE, status=1)
    assert done.stdout == "log.jsonl: 4 new messages in session log (1 problem reported)\n"
    refusal, problem = done.stderr.splitlines()
    assert "table.csv holds no conversation" in refusal
    assert problem == "statebus: log.jsonl, line 5: skipped: the JSON is cut short"
    again = statebus(tmp_path, "import", "log.jsonl", "--json", STATEBUS_STORE="chat.db")
    assert json_lines(again) == [
        {"file": "log.jsonl", "sessions": ["log"], "added": 0, "problems": 1}
    ]
    assert (
        "line 5" in statebus(tmp_path, "import", "--strict", "log.jsonl", *STORE, status=1).stderr
    )


def test_import_reads_a_pipe(tmp_path):
    statebus(tmp_path, "import", "/dev/stdin", "--session", "p", *STORE, stdin=lines(*CHAT))
    assert outline(state_of(tmp_path / "chat.db", "p").messages) == OUTLINE


def test_import_shows_a_bar_on_a_terminal(tmp_path):
    save(tmp_path, CHAT, "[red].json")
    shown = on_a_terminal(tmp_path, "import", "[red].json", *STORE)
    assert re.search(r"\[red\]\.json .*━.*\d+%", shown)


@pytest.mark.parametrize(
    "name", ["anthropic", "openai-chat", "openai_responses", "gemini", "jsonl"]
)
def test_what_is_exported_imports_again(tmp_path, store, name):
    save(tmp_path, statebus(tmp_path, "export", "alice", "--format", name, *STORE).stdout, "alice")
    statebus(tmp_path, "import", "--strict", "alice", "--store", "other.db")
    copy = state_of(tmp_path / "other.db", "alice")
    assert outline(copy.messages) == OUTLINE
    assert (copy == state_of(store, "alice")) == (name == "jsonl")


def test_the_list_of_commands_loads_no_format():
    code = "import sys, statebus.cli._app; print([m for m in sys.modules if 's.formats' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_ls_lists_the_newest_first(tmp_path, store):
    listed = json_lines(statebus(tmp_path, "ls", "--json", *STORE))
    assert [(s["id"], s["seq"], s["metadata"]) for s in listed] == [
        ("alice", 5, {}),
        ("bob", 1, {"user": "bob"}),
    ]
    for option, name in ("--limit=1", "alice"), ("--where=user=bob", "bob"):
        _, row = statebus(tmp_path, "ls", option, *STORE).stdout.splitlines()
        assert row.split()[3:5] == [name, "idle"]
    for status, count in ("idle", 2), ("waiting", 0):
        listed = json_lines(statebus(tmp_path, "ls", "--json", "--status", status, *STORE))
        assert [session["status"] for session in listed] == [status] * count


def test_show_prints_a_transcript_in_any_locale(tmp_path, store):
    shown = statebus(tmp_path, "show", "alice", *STORE, PYTHONIOENCODING="ascii").stdout
    assert re.sub(r"  \d{4}-.*", "", shown) == (
        "user\n  Weather in Troms\\xf8?\n\n"
        'assistant\n  [call] weather {"city":"Oslo"}\n\n'
        "tool\n  [result] rain\n\n"
        "assistant\n  It rains.\n\n"
    )
    first = json_lines(statebus(tmp_path, "show", "alice", "--json", "--seq", 1, *STORE))
    assert list(map(Message.from_dict, first)) == [state_of(store, "alice").messages[0]]


def test_fork_and_rm(tmp_path, store):
    statebus(tmp_path, "fork", "alice", "short", "--seq", 1, *STORE)
    assert outline(state_of(store, "short").messages) == OUTLINE[:1]
    statebus(tmp_path, "rm", "short", "nobody", *STORE, status=1)
    statebus(tmp_path, "rm", "alice", "bob", *STORE)
    assert [info.id for info in with_bus(store, lambda bus: bus.sessions())] == ["short"]


def test_tail_follows_another_process_until_ctrl_c(tmp_path, store):
    with started(tmp_path, "tail", "alice", "-n", 1, *STORE) as tail:
        assert "assistant: It rains." in tail.stdout.readline()
        with_bus(store, lambda bus: bus.session("alice").add_message(Message.user(NASTY)))
        line = tail.stdout.readline()
        assert re.search(r"6  message_added +user: a\\x1b", line)
        assert line[:-1].isprintable()
        tail.send_signal(signal.SIGINT)
        assert (tail.communicate(timeout=30), tail.returncode) == (("", ""), 130)


def test_tail_waits_for_a_session_and_ends_with_it(tmp_path, store):
    with started(tmp_path, "tail", "new", "--json", *STORE) as tail:
        assert "waiting" in tail.stderr.readline()
        with_bus(store, lambda bus: bus.session("new").set_variable("n", 1))
        assert json.loads(tail.stdout.readline())["type"] == "variable_changed"
        with_bus(store, lambda bus: bus.session("new").delete())
        assert tail.wait(30) == 1
        assert tail.stderr.read() == "statebus: session 'new' has been deleted\n"


@pytest.mark.parametrize(
    "args", [("show", "alice"), ("export", "alice"), ("tail", "alice"), ("replay", "chat.json")]
)
def test_a_closed_pipe_ends_a_command_quietly(tmp_path, store, args):
    save(tmp_path, CHAT)
    with started(tmp_path, *args, *STORE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(30)) == ("", 141)


def test_control_characters_never_reach_the_terminal(tmp_path):
    odd = {"id": NASTY, "title": NASTY, "messages": [user(NASTY), {"role": NASTY, "content": "x"}]}
    path = save(tmp_path, odd, f"{NASTY}.json")
    for args in (
        ("import", path),
        ("ls",),
        ("show", NASTY),
        ("show", NASTY, "--json"),
        ("export", NASTY),
        ("fork", NASTY, NASTY + "2"),
        ("rm", NASTY),
        ("replay", path),
    ):
        done = statebus(tmp_path, *args, *STORE)
        assert (done.stdout + done.stderr).replace("\n", "").isprintable(), args
        assert "[red]" in done.stdout
        if "--json" in args:
            assert json_lines(done)[0]["content"][0]["text"] == NASTY


@pytest.mark.parametrize(
    "args", ["ls", "show a", "tail a", "export a", "check", "rm a", "fork a b", "import no.json"]
)
def test_no_database_is_created_by_reading(tmp_path, args):
    done = statebus(tmp_path, *args.split(), *STORE, status=2 if "import" in args else 1)
    assert len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "status", "complaint"),
    [
        ("ls", 2, "Missing option '--store'"),
        ("export alice --format xml --store chat.db", 2, "'xml' is not one of"),
        ("show nobody --store chat.db", 1, "there is no session 'nobody'"),
        ("fork alice bob --store chat.db", 1, "'bob' exists"),
        ("tail alice --after 99 --store chat.db", 1, "has no event 99"),
        ("ls --store chat.json", 1, "not a SQLite database"),
        ("ls --store mysql://host/db", 1, "scheme"),
        ("import chat.json --store missing/chat.db", 1, "missing"),
    ],
)
def test_an_error_is_one_line(tmp_path, store, args, status, complaint):
    save(tmp_path, CHAT)
    done = statebus(tmp_path, *args.split(), status=status)
    (line,) = done.stderr.splitlines()
    assert (done.stdout, complaint in line) == ("", True), line


@pytest.mark.parametrize("absent", ["click", "rich"])
def test_without_the_extra_one_line_says_what_to_install(absent):
    code = f"import sys; sys.modules[{absent!r}] = None; import statebus.cli; statebus.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment(), capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "needs the cli extra" in line) == (1, True)
