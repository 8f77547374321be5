import pytest

agents = pytest.importorskip("agents", reason="needs the extra openai-agents")


@pytest.fixture
def anyio_backend():
    return "asyncio"
