"""Limits are refused under a memory cap, and a long file is never held whole."""

import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from statebus import FileBlock
from statebus.errors import FormatError
from statebus.formats.files import read_file
from tests.formats.files.support import CHAT, OUTLINE, lines, outline, read, save, user
from tests.formats.support import under_a_memory_cap

READ = """
from statebus.errors import FormatError
from statebus.formats.files import read_file
try:
    list(read_file(sys.argv[1], on_problem=print))
except FormatError as error:
    print(error)
"""


def complaints_about(path):
    try:
        return under_a_memory_cap(READ, path)
    finally:
        path.unlink()


@pytest.mark.parametrize(
    ("start", "piece", "times", "size", "complaint"),
    [
        ('{"content": "', "", 0, 2**32, "line 1: over the limit of 128 MiB"),
        ("[\n", "", 0, 2**32, "line 1: over the limit of 128 MiB"),
        ("[", "[],", 20_000_000, 0, "over the limit of 10,000,000 values"),
        ("[\n", "{},\n", 15_000_000, 0, "over the limit of 10,000,000 values"),
        ("", "[", 1_000_000, 0, "limit of 100"),
        ("[\n", '{"a":\n', 1_000_000, 0, "limit of 100"),
        ("[", "9", 1_000_000, 0, "4300 digits"),
        ("", "junk\n", 10_000_000, 0, "stopped after 1,000 bad lines"),
    ],
    ids=["line", "document", "values", "values 2", "depth", "depth 2", "number", "junk"],
)
def test_a_limit_is_refused_under_a_memory_cap(tmp_path, start, piece, times, size, complaint):
    path = save(tmp_path, start + piece * times)
    if size:
        with path.open("r+b") as file:
            file.truncate(size)
    assert complaint in complaints_about(path)


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        ("zeroblob(129 << 20)", "a row is over the limit of 128 MiB"),
        ("'[' || replace(hex(zeroblob(10000000)), '00', '[],') || '0]'", "10,000,000 values"),
    ],
    ids=["size", "values"],
)
def test_a_row_of_a_database_has_the_limits_of_a_line(tmp_path, cell, complaint):
    with closing(sqlite3.connect(tmp_path / "a.db")) as db, db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("CREATE TABLE t (id, session_id, created_at, message_data)")
        db.execute(f"INSERT INTO t VALUES (1, 'alice', NULL, {cell})")
    assert complaint in complaints_about(tmp_path / "a.db")


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\3\4"])
def test_an_archive_is_refused_unopened(tmp_path, start):
    with (path := save(tmp_path, start)).open("r+b") as file:
        file.truncate(2**32)
    assert "unpack it" in complaints_about(path)


def test_an_attachment_takes_no_room_for_the_size_that_it_claims(tmp_path):
    file = FileBlock("f", media_type="text/plain", size=2**40).to_dict()
    part = {"type": "attachment_part", "session_id": "alice", "file": file, "data": "AAAA"}
    path = save(tmp_path, lines(CHAT, part | {"offset": 0}, part | {"offset": 2**40 - 3}))
    assert "lacks all or part of the attachment" in complaints_about(path)


@pytest.mark.parametrize("depth", [150, 600, 990])
def test_a_message_nested_too_deeply_costs_only_itself(tmp_path, depth):
    deep = '{"a":' * depth + "1" + "}" * depth
    message = f'{{"role": "user", "content": [{{"type": "data", "data": {deep}}}]}}\n'
    (found,), [(line, text)] = read(save(tmp_path, lines(*CHAT) + message))
    assert (outline(found.messages), line) == (OUTLINE, 5)
    assert "nested" in text


def test_depth_in_any_field_raises_no_error_but_ours(tmp_path):
    record = f'{{"type": {"[" * 1010}{"]" * 1010}, "parentUuid": null, "message": {{}}}}'
    with pytest.raises(FormatError, match=r"chat\.json"):
        read(save(tmp_path, "[]\n" + record))


@pytest.mark.parametrize("by_message", [False, True])
def test_ten_times_the_lines_need_no_more_memory(tmp_path, by_message):
    def peak(count):
        message = user("x" * 50_000)
        records = [
            message | {"session_id": f"s{n}"} if by_message else [message] for n in range(count)
        ]
        path = save(tmp_path, lines(*records))
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_file(path)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(300) < 1.5 * peak(30)
