"""Limits are refused under a memory cap, and a long file is never held whole."""

import subprocess
import sys
import tracemalloc

import pytest

from statebus.errors import FormatError
from statebus.formats.files import read_file
from tests.formats.files.support import CHAT, OUTLINE, lines, outline, read, save, user

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (500 * 2**20,) * 2)
from statebus.errors import FormatError
from statebus.formats.files import read_file
try:
    list(read_file(sys.argv[1]))
except FormatError as error:
    print(error)
"""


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
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, path], capture_output=True, text=True, timeout=60
    )
    path.unlink()
    assert (done.stderr, done.returncode) == ("", 0)
    assert complaint in done.stdout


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
