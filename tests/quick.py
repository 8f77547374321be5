"""Which tests a plain `pytest` leaves to `pytest --full`, so that it ends in a few minutes.

Tests that are named on the command line always run.
"""

import collections
import re

import pytest

SLOW = "is slow"
#: Why the tests under each path are left out.
PATHS = {
    "needs a browser or Node.js": """
        ai_sdk assistant copilotkit web/inspector web/test_agui web/test_browser web/test_client
        web/test_files_in_browser web/test_small_chat
    """,
    "needs a framework": """
        api/test_surface integrations/langgraph integrations/openai_agents integrations/pydantic_ai
        integrations/shared test_benchmarks test_docs.py::test_the_examples_run
    """,
    "needs a database server": "stores/test_postgres stores/test_redis stores/test_remote",
    SLOW: """
        cli/test_content cli/test_demo cli/test_runs cli/test_serve cli/test_subscribers
        erasure/test_property examples faults formats/files/test_importing formats/test_fuzz
        test_install web/test_shutdown window/test_properties
    """,
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests and variants too")


def reason_to_leave_out(item):
    name = item.nodeid.removeprefix("tests/")
    for reason, paths in PATHS.items():
        if name.startswith(tuple(paths.split())):
            return reason
    if re.search(r"::Test(Postgres|PgBouncer|Redis)|\[.*\b(postgres|redis)\b", name):
        return "needs a database server"
    if re.search(r"\[.*\btrio\b", name):
        return "repeats a test on trio"
    return SLOW if item.get_closest_marker("slow") else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full") or config.args != config.getini("testpaths"):
        return
    for item in items:
        if reason := reason_to_leave_out(item):
            item.add_marker(pytest.mark.skip(reason=f"{reason}, so it runs only with --full"))


def pytest_terminal_summary(terminalreporter):
    """Give each reason once. pytest's own summary has a line for every place."""
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = collections.Counter(r.longrepr[2].removeprefix("Skipped: ") for r in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:>5} skipped: {reason}")
