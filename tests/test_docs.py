"""Every example in the manual runs, and every link between its pages leads somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.formats.server import model_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)

RUNNER = """
import ast, asyncio, inspect, sys, types

async def main(path):
    module = sys.modules["example"] = types.ModuleType("example")
    source = open(path, encoding="utf-8").read()
    code = compile(source, path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, vars(module))):
        await result

asyncio.run(main(sys.argv[1]))
"""


def as_program(page):
    """The page's blocks as one program, in which they keep their line numbers."""
    text = page.read_text("utf-8")
    lines = [""] * text.count("\n")
    for block in FENCE.finditer(text):
        first = text.count("\n", 0, block.start(2))
        for number, line in enumerate(block[2].splitlines(), first):
            if block[1] == "python":
                lines[number] = line
            elif line.startswith("$ statebus"):
                command = f"{shlex.quote(sys.executable)} -m {line[2:]}"
                lines[number] = f"__import__('subprocess').run({command!r}, shell=True, check=True)"
    return "\n".join(lines)


@pytest.mark.parametrize("page", [p for p in PAGES if as_program(p).strip()], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    run(as_program(page), tmp_path)


def test_the_agent_in_the_readme_answers_through_the_real_sdk(tmp_path):
    [source] = re.findall(r"^```py\n(.*?)^```", PAGES[0].read_text("utf-8"), re.DOTALL | re.M)
    with model_server() as server:
        printed = run(source, tmp_path, OPENAI_BASE_URL=f"{server.url}/v1", OPENAI_API_KEY="test")
    assert printed == "Answer 2.\n"


def run(source, tmp_path, **variables):
    program, folder = tmp_path / "page.md", tmp_path / "work"
    program.write_text(source, "utf-8")
    folder.mkdir()
    environment = {key: value for key, value in os.environ.items() if key != "STATEBUS_STORE"}
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, program],
        cwd=folder,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in readme] == []
