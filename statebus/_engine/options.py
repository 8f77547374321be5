"""A bus's settings, checked once."""

from typing import Any

from statebus._model.data import checked, value_class
from statebus._model.tokens import CountTokens
from statebus._model.values import check_count, check_seconds, wrong_type


def _function(value: Any, path: str) -> Any:
    if not callable(value) or hasattr(value, "encode"):
        raise wrong_type(path, "a function of a message, such as count_with(tokenizer)", value)
    return value


def _optional_seconds(value: object, path: str) -> float | None:
    return None if value is None else check_seconds(value, path)


@value_class
class Options:
    count_tokens: CountTokens = checked(_function)
    lease: float = checked(check_seconds)
    flush_interval: float = checked(check_seconds)
    close_timeout: float = checked(check_seconds)
    ttl: float | None = checked(_optional_seconds)
    max_idle_sessions: int = checked(check_count)
    max_cached_files: int = checked(check_count)
    max_cached_bytes: int = checked(check_count)
