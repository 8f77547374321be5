from tests.engine.conftest import elsewhere, failures, no_stray_errors, session

__all__ = ["elsewhere", "failures", "no_stray_errors", "session"]
