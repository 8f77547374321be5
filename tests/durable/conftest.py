from tests.engine.conftest import elsewhere, failures, session

__all__ = ["elsewhere", "failures", "session"]
