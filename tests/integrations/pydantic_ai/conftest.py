import pytest


@pytest.fixture
def anyio_backend(setup):
    """Pydantic AI runs on asyncio alone."""
    return "asyncio"


@pytest.fixture
async def chat(script):
    """A driver, and the session "s" of the bus that it uses."""
    from tests.integrations.pydantic_ai.support import Chat

    async with Chat.open(script) as chat:
        yield chat
