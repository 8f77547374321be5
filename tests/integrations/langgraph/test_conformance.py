import pytest

conformance = pytest.importorskip("langgraph.checkpoint.conformance")

from statebus.integrations.langgraph import StateBusSaver  # noqa: E402


@pytest.mark.anyio
async def test_the_saver_passes_every_conformance_test(durable):
    @conformance.checkpointer_test(name="statebus")
    async def make():
        saver = StateBusSaver(durable)
        try:
            yield saver
        finally:
            saver.close()

    results = (await conformance.validate(make)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81
