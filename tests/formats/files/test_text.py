"""However a file was saved, it reads as the clean one does, or the error names the cause."""

import gzip
import json
import logging
import re

import pytest

from statebus.errors import FormatError, InvalidValueError, NotFoundError
from statebus.formats.files import read_file
from tests.formats.files.support import CHAT, OUTLINE, lines, outline, read, read_clean, save, user

LAYOUTS = {
    "indented": json.dumps({"messages": CHAT}, indent=2, ensure_ascii=False),
    "one line": json.dumps(CHAT, ensure_ascii=False),
    "an item a line": "[\n" + ",\n".join(lines(*CHAT).splitlines()) + "\n]",
    "wrapped by hand": '{"messages": [' + ",\n".join(lines(*CHAT).splitlines()) + "]}",
    "a message a line": lines(*CHAT),
    "indented, one after another": "\n".join(json.dumps(message, indent=1) for message in CHAT),
}
SAVED = {
    "plain": str.encode,
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")
    },
    "zeros left by log rotation": lambda text: bytes(9) + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", "\n \t\n") + "\n\n").encode(),
    "upper-case roles": lambda text: (
        text.replace('"user"', '"USER"').replace('"tool"', '" Ｔool. "').encode()
    ),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reads_as_the_clean_file_does(tmp_path, layout, saved):
    conversation = read_clean(save(tmp_path, SAVED[saved](LAYOUTS[layout])))
    assert (conversation.id, outline(conversation.messages)) == ("chat", OUTLINE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_line_torn_at_any_byte_is_skipped_and_reported(tmp_path, encoding):
    whole = len(lines(*CHAT).encode(encoding))
    data = lines(*CHAT, user("Blåbær")).encode(encoding)
    for end in range(whole + 2, len(data) - 2):
        (found,), problems = read(save(tmp_path, data[:end]))
        assert outline(found.messages) == OUTLINE
        assert [line for line, _ in problems] == [5]


def test_a_torn_first_line_does_not_hide_the_rest(tmp_path):
    (found,), problems = read(save(tmp_path, '{"role": "user", "content":\n' + lines(*CHAT)))
    assert outline(found.messages) == OUTLINE
    assert problems == [(1, "skipped: the JSON is cut short")]


def test_a_code_fence_and_a_comment_are_reported(tmp_path):
    text = f"```json\n// saved\n{LAYOUTS['indented']}\n```\n"
    (found,), problems = read(save(tmp_path, text))
    assert outline(found.messages) == OUTLINE
    assert [line for line, _ in problems] == [1, 2, text.count("\n")]


def test_a_bad_message_in_a_document_is_reported_with_its_own_line(tmp_path):
    path = save(tmp_path, {"a": ["]", {}], "messages": [*CHAT, {"role": "judge", "content": "9"}]})
    (found,), [(line, text)] = read(path)
    assert outline(found.messages) == OUTLINE
    assert "judge" in path.read_text(encoding="utf-8").splitlines()[line]
    assert text == "messages[4]: skipped: the role 'judge' is not user, assistant, system or tool"


def test_a_syntax_error_in_a_document_names_its_line(tmp_path):
    with pytest.raises(FormatError, match=r"chat\.json, line 4: not valid JSON at column 2"):
        read(save(tmp_path, '\n{"messages": [\n {"role": "user", "content": "a"},\n ?]\n}'))


def test_windows_text_is_read_and_reported_unless_its_encoding_is_named(tmp_path):
    path = save(tmp_path, lines(*CHAT).encode("cp1252"))
    (found,), [(line, text)] = read(path)
    assert (outline(found.messages), line) == (OUTLINE, 1)
    assert "Windows-1252" in text and "--encoding" in text
    (found,), problems = read(save(tmp_path, lines(user("表")).encode("cp932")), encoding="cp932")
    assert (found.messages[0].text, problems) == ("表", [])


def test_a_line_separator_in_text_ends_no_line(tmp_path):
    text = "a\u2028b\x85c"
    assert read_clean(save(tmp_path, lines(user(text)))).messages[0].text == text


def test_nan_costs_no_conversation(tmp_path):
    (found,), problems = read(save(tmp_path, {"cost": float("nan"), "messages": CHAT}))
    assert outline(found.messages) == OUTLINE
    assert problems == [(1, "NaN is not JSON; it became null")]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ("", "holds no conversation"),
        ("[]", "no messages in this list"),
        ("role,content\nuser,hi\n", "line 1: 'role,content' is not a JSON object"),
        ("[{'role': 'user', 'content': 'hi'}]", "line 1: not valid JSON"),
        ({"name": "x", "version": 1}, r"keys \['name', 'version'\]"),
        ('{"type": "message_start", "message": {"role": "assistant", "content": []}}', "stream"),
        (gzip.compress(b"[]"), "gzip"),
        (b"SQLite format 3\0", "damaged SQLite database"),
    ],
    ids=range(8),
)
def test_a_file_of_something_else_gives_one_error(tmp_path, data, complaint):
    with pytest.raises(FormatError, match=complaint):
        list(read_file(save(tmp_path, data), on_problem=pytest.fail))


def test_the_example_in_the_advice_for_an_unreadable_file_can_be_read(tmp_path):
    with pytest.raises(FormatError) as refusal:
        read(save(tmp_path, "<html><body>Hi</body></html>"))
    example = re.search(r"like (\[.*\])", str(refusal.value))[1]
    assert outline(read_clean(save(tmp_path, example)).messages) == [("user", "Hi")]


def test_a_kind_of_problem_is_reported_once_with_its_count(tmp_path):
    judged = {"messages": [user("Blåbær"), {"role": "judge", "content": "9"}]}
    found, problems = read(save(tmp_path, (lines(judged) * 1200).encode("cp1252"), "a.jsonl"))
    assert len(found) == 1200
    assert [(line, text.endswith(" (1,200 times)")) for line, text in problems] == [(1, True)] * 2


def test_a_reader_that_stops_early_is_told_what_it_has_missed_so_far(tmp_path):
    problems = []
    found = read_file(save(tmp_path, lines([*CHAT, 5], CHAT, CHAT)), on_problem=problems.append)
    next(found)
    found.close()
    assert [problem.text for problem in problems] == ["[4]: skipped: 5 is not a message"]


def test_a_wrong_path_or_encoding_is_named(tmp_path):
    with pytest.raises(NotFoundError, match=r"no file .*nope"):
        read(tmp_path / "nope")
    with pytest.raises(FormatError, match="cannot read"):
        read(tmp_path)
    with pytest.raises(InvalidValueError, match="no encoding 'utf-9'"):
        read(save(tmp_path, CHAT), encoding="utf-9")


def test_problems_are_logged_by_default_and_refused_when_strict(tmp_path, caplog):
    path = save(tmp_path, lines(*CHAT) + "{oops\n")
    with caplog.at_level(logging.WARNING, "statebus"):
        list(read_file(path))
    assert "line 5: skipped" in caplog.text
    with pytest.raises(FormatError, match=r"line 5: .*strict"):
        read_clean(path)


@pytest.mark.parametrize("indent", [None, 1])
def test_json_that_its_encoding_breaks_gets_advice_that_works(tmp_path, indent):
    text = json.dumps([user("表示")], indent=indent, ensure_ascii=False)
    path = save(tmp_path, text.encode("cp932"))
    with pytest.raises(FormatError, match="not UTF-8; name the encoding with --encoding"):
        read(path)
    (found,), problems = read(path, encoding="cp932")
    assert (found.messages[0].text, problems) == ("表示", [])


def test_a_file_compressed_with_zstandard_is_named_as_such(tmp_path):
    with pytest.raises(FormatError, match="Zstandard; unpack it"):
        read(save(tmp_path, bytes.fromhex("28b52ffd200001000000"), "rollout.jsonl.zst"))
