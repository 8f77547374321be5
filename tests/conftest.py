import os
import signal
from pathlib import Path

import pytest

from statebus import StateBus
from statebus.stores import MemoryStore

pytest_plugins = ["tests.servers", "tests.quick"]

ROOT = Path(__file__).parent.parent
LOOPS = ("asyncio", "trio")
EMBEDDED = [(kind, loop) for kind in ("memory", "sqlite") for loop in LOOPS]
SERVERS = [("postgres", "asyncio"), ("redis", "asyncio")]

# Tests start hundreds of interpreters, which would each compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# No framework may report to its maker, in this process or in those that tests start.
os.environ.update(
    DO_NOT_TRACK="1",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)
# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait on a server or a browser, so use more workers than cores."""
    return min((os.cpu_count() or 1) + 1, 8)


def pytest_generate_tests(metafunc):
    """Run each async test on both loops, and one that takes a store on each store and its loops.

    `durable` leaves out memory. The mark `embedded` leaves out the servers.
    """
    names = metafunc.fixturenames
    if "setup" not in names:
        return
    setups = [("memory", loop) for loop in LOOPS]
    if "target" in names:
        embedded = metafunc.definition.get_closest_marker("embedded")
        setups = EMBEDDED if embedded else EMBEDDED + SERVERS
    if "durable" in names:
        setups = [setup for setup in setups if setup[0] != "memory"]
    if "loop_name" not in names:
        setups = [setup for setup in setups if setup[1] == "asyncio"]
    ids = ["-".join(setup) if "target" in names else setup[1] for setup in setups]
    metafunc.parametrize("setup", setups, ids=ids)


@pytest.fixture
def loop_name(setup):
    return setup[1]


@pytest.fixture
def anyio_backend(loop_name):
    return loop_name


@pytest.fixture
def target(setup, request, tmp_path):
    """An argument for StateBus. Every bus that is opened on it sees the same sessions."""
    if setup[0] == "memory":
        return MemoryStore()
    if setup[0] == "sqlite":
        return str(tmp_path / "bus.db")
    return request.getfixturevalue(f"{setup[0]}_server").url()


@pytest.fixture
def durable(target):
    """A path or a URL, which other processes can open too."""
    return target


@pytest.fixture
async def bus(target):
    """An open bus on each store. A subscriber's failure fails the test."""
    failures = []
    async with StateBus(target, on_error=lambda error, event: failures.append(error)) as bus:
        yield bus
    assert not failures


@pytest.fixture(scope="session")
def samples():
    folder = Path(os.environ.get("STATEBUS_SAMPLES", ROOT.parent / "shared" / "samples"))
    if not folder.is_dir():
        pytest.skip("needs the sample conversations: set STATEBUS_SAMPLES to their folder")
    return folder.resolve()
