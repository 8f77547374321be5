"""A bus's settings."""

from typing import NamedTuple

from statebus._model.agent import Permissions
from statebus._model.tokens import CountTokens
from statebus._model.values import check_count, check_seconds, wrong_type
from statebus._state.guards import Guard


class Options(NamedTuple):
    count_tokens: CountTokens
    lease: float
    flush_interval: float
    close_timeout: float
    ttl: float | None
    max_idle_sessions: int
    max_cached_files: int
    max_cached_bytes: int
    guards: tuple[Guard, ...]
    permissions: Permissions | None
    catch_up_timeout: float
    max_age: float | None
    upload_ttl: float

    def check(self) -> None:
        if not callable(self.count_tokens) or hasattr(self.count_tokens, "encode"):
            expected = "a function of a message, such as count_with(tokenizer)"
            raise wrong_type("count_tokens", expected, self.count_tokens)
        if not isinstance(self.permissions, Permissions | None):
            raise wrong_type("permissions", "Permissions(rules=[...])", self.permissions)
        for name in ("lease", "flush_interval", "close_timeout", "catch_up_timeout", "upload_ttl"):
            check_seconds(getattr(self, name), name)
        for name in ("ttl", "max_age"):
            if getattr(self, name) is not None:
                check_seconds(getattr(self, name), name)
        for name in ("max_idle_sessions", "max_cached_files", "max_cached_bytes"):
            check_count(getattr(self, name), name)
