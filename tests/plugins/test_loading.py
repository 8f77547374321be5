import os
import subprocess
import sys

import pytest

from statebus import Message, StateBus
from statebus.errors import SetupError
from tests.conftest import ROOT

USE_TITLER = """
from statebus import Message
from statebus.blocking import StateBus

with StateBus() as bus:
    bus.session("a").add_message(Message.user("Nothing loads unless it is named"))
    bus.drain()
    print(dict(bus.session("a").snapshot().metadata))
with StateBus(plugins=["titler"]) as bus:
    bus.session("a").add_message(Message.user("Where do otters sleep?"))
    bus.session("a").add_message(Message.user("And seals?"))
    bus.drain()
    print(bus.sessions()[0].metadata["title"])
    print(sum(event.type == "titler.titled" for event in bus.session("a").history()))
"""


def python(*args, **env):
    done = subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, env=os.environ | env, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_an_installed_plugin_package_loads_by_name(tmp_path):
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path]
    python("-m", "pip", "install", *flags, ROOT / "examples" / "titler")
    assert python("-c", USE_TITLER, PYTHONPATH=str(tmp_path)) == [
        "{}",
        "Where do otters sleep?",
        "1",
    ]


@pytest.mark.anyio
async def test_every_built_in_plugin_loads_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["token_counter", "event_logger", "jsonl_sink", "auto_compact", "opentelemetry"]
    failures = []
    bus = StateBus(plugins=names, on_error=lambda *args: failures.append(args))
    async with bus, bus.session("a").turn() as turn:
        await turn.add_message(Message.user("Hello"))
    assert [plugin.name for plugin in bus.plugins] == [name.replace("_", "") for name in names]
    assert len((tmp_path / "statebus-logs" / "a.jsonl").read_text().splitlines()) == 3
    assert not failures


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(SetupError, match=r"'tokens'.*token_counter"):
        StateBus(plugins=["tokens"])


def test_importing_the_plugins_loads_no_optional_dependency():
    loaded = python("-c", "import sys, statebus.plugins; print(*sys.modules, sep='\\n')")
    assert not {"opentelemetry", "rich", "click", "starlette", "psycopg", "redis"} & {*loaded}


def test_without_opentelemetry_the_error_names_the_extra():
    code = """
import sys, statebus
sys.modules["opentelemetry"] = None
try:
    statebus.StateBus(plugins=["opentelemetry"])
except statebus.errors.SetupError as error:
    print(error)
"""
    assert "`otel` extra" in python("-c", code)[0]
