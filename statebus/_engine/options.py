"""A bus's settings."""

from typing import NamedTuple

from statebus._model.tokens import CountTokens
from statebus._model.values import check_count, check_seconds, wrong_type


class Options(NamedTuple):
    count_tokens: CountTokens
    lease: float
    flush_interval: float
    close_timeout: float
    ttl: float | None
    max_idle_sessions: int
    max_cached_files: int
    max_cached_bytes: int

    def check(self) -> None:
        if not callable(self.count_tokens) or hasattr(self.count_tokens, "encode"):
            expected = "a function of a message, such as count_with(tokenizer)"
            raise wrong_type("count_tokens", expected, self.count_tokens)
        for name in ("lease", "flush_interval", "close_timeout"):
            check_seconds(getattr(self, name), name)
        if self.ttl is not None:
            check_seconds(self.ttl, "ttl")
        for name in ("max_idle_sessions", "max_cached_files", "max_cached_bytes"):
            check_count(getattr(self, name), name)
