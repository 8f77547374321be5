"""Which tests a plain `pytest` leaves to `pytest --full`, so that it ends in a few minutes.

Tests that are named on the command line always run.
"""

import collections
import re

import pytest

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
    "is slow": """
        cli/test_catalog cli/test_commands cli/test_content cli/test_copy cli/test_demo
        cli/test_runs cli/test_serve cli/test_subscribers engine/test_independence
        engine/test_limits engine/test_processes engine/test_resources erasure/test_property
        examples faults format/test_damage format/test_sqlite_upgrade formats/files/test_fuzz
        formats/files/test_importing formats/files/test_limits formats/test_fuzz formats/test_sdks
        loop/test_accepted_state loop/test_flushing loop/test_processes
        plugins/test_jsonl_sink_durable stores/test_faults stores/test_sqlite_ test_install
        web/test_erasure web/test_fuzz web/test_oversize web/test_resume web/test_shutdown
        window/test_properties
    """,
}
#: The same for the tests whose names match.
NAMES = {
    "needs a database server": r"::Test(Postgres|PgBouncer|Redis)|\[.*\b(postgres|redis)",
    "repeats a test on trio": r"\[.*\btrio\b",
    "needs a browser or Node.js": r"^web/.*_client_",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the slow tests and variants too")


def reason_to_leave_out(item):
    name = item.nodeid.removeprefix("tests/")
    for reason, paths in PATHS.items():
        if name.startswith(tuple(paths.split())):
            return reason
    return next((why for why, pattern in NAMES.items() if re.search(pattern, name)), None)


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
