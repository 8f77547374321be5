"""Token counts as a provider reported them."""

from collections.abc import Mapping
from typing import Any, Self

from statebus._model.data import Data, checked, fields_of, value_class
from statebus._model.values import check_count
from statebus.errors import InvalidValueError


@value_class
class Usage(Data):
    """``input_tokens`` is the whole prompt: the two cache counts are parts of it."""

    input_tokens: int = checked(check_count, default=0)
    output_tokens: int = checked(check_count, default=0)
    cache_read_tokens: int = checked(check_count, default=0, kw_only=True)
    cache_write_tokens: int = checked(check_count, default=0, kw_only=True)
    reasoning_tokens: int = checked(check_count, default=0, kw_only=True)

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        names = [field.name for field in fields_of(Usage)]
        return Usage(**{n: min(getattr(self, n) + getattr(other, n), 2**62 - 1) for n in names})

    @classmethod
    def from_provider(cls, usage: object) -> Self:
        """Read the ``usage`` of an Anthropic or OpenAI response, as a dict or an SDK object."""
        if isinstance(usage, cls):
            return usage
        prompt = _find(usage, "input_tokens", "prompt_tokens")
        output = _find(usage, "output_tokens", "completion_tokens")
        if prompt is None and output is None:
            raise InvalidValueError(f"usage: no input or output token count in {usage!r:.80}")
        # Anthropic counts cached input beside the rest; OpenAI counts it within.
        read = _count(usage, "cache_read_input_tokens")
        written = _count(usage, "cache_creation_input_tokens")
        beside = read + written if _find(usage, "prompt_tokens") is None else 0
        inputs = _find(usage, "input_tokens_details", "prompt_tokens_details")
        outputs = _find(usage, "output_tokens_details", "completion_tokens_details")
        return cls(
            check_count(prompt or 0, "input_tokens") + beside,
            output or 0,
            cache_read_tokens=read or _count(inputs, "cached_tokens"),
            cache_write_tokens=written or _count(inputs, "cache_write_tokens"),
            reasoning_tokens=_count(outputs, "reasoning_tokens", "thinking_tokens"),
        )


def _find(source: object, *names: str) -> Any:
    for name in names:
        value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        if value is not None:
            return value
    return None


def _count(source: object, *names: str) -> int:
    return check_count(_find(source, *names) or 0, names[0])
