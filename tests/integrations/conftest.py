import pytest

from tests.integrations.script import Script


@pytest.fixture
def script(tmp_path):
    script = Script(tmp_path)
    yield script
    script.open_gate()
