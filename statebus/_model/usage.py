"""Token counts as a provider reported them.

Providers and frameworks name the same counts differently, and disagree on whether cached input and
reasoning are inside the two main counts or beside them. The names are in tables. Where a report
has a total, the total settles what is inside.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, Self

from statebus._model.building import builder
from statebus._model.data import Data, checked, fields_of, value_class
from statebus._model.values import check_count
from statebus.errors import InvalidValueError

#: The names of each count. Of those that a report has, the first is used.
_INPUT = (
    "input_tokens",
    "prompt_tokens",
    "prompt_token_count",
    "request_tokens",
    "prompt_eval_count",
)
_OUTPUT = (
    *("output_tokens", "completion_tokens", "candidates_token_count", "response_token_count"),
    *("response_tokens", "eval_count"),
)
_TOTAL = ("total_tokens", "total_token_count")
#: Anthropic and Bedrock count these beside the input.
_BESIDE = ("cache_read_input_tokens", "cache_creation_input_tokens", "cache_write_input_tokens")
_READ = (
    *("cache_read_input_tokens", "cache_read_tokens", "cached_tokens", "cached_input_tokens"),
    *("cache_read", "prompt_cache_hit_tokens", "cached_content_token_count", "num_cached_tokens"),
    *("cached_content_tokens", "priority_cache_read", "flex_cache_read"),
)
_WRITE = (
    *("cache_creation_input_tokens", "cache_write_input_tokens", "cache_write_tokens"),
    *("cache_creation_tokens", "cache_creation"),
)
_REASONING = (
    *("reasoning_tokens", "thinking_tokens", "reasoning_output_tokens", "thoughts_token_count"),
    *("thoughts_tokens", "reasoning", "priority_reasoning", "flex_reasoning"),
)
#: The objects within a report that can hold cache and reasoning counts.
_DETAILS = (
    *("input_tokens_details", "prompt_tokens_details", "input_token_details", "details"),
    *("output_tokens_details", "completion_tokens_details", "output_token_details"),
)
_KNOWN = {*_INPUT, *_OUTPUT, *_TOTAL, *_READ, *_WRITE, *_REASONING}
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")
#: The attributes of a plain object that are worth reading. Others may be costly properties.
_ATTRIBUTES = re.compile(r"(?!_).*(tokens|count|details|cache|reasoning|iterations|type)", re.I)
_CACHE_WORDS = re.compile(r"(?<!un)(?<!no_)(?<!non_)cache(?!.*miss)")
_REASONING_WORDS = re.compile(r"reasoning|thinking|thought")


@value_class
class Usage(Data):
    """``input_tokens`` is the whole prompt: the two cache counts are parts of it.

    In the same way, ``reasoning_tokens`` is a part of ``output_tokens``.
    """

    input_tokens: int = checked(check_count, default=0)
    output_tokens: int = checked(check_count, default=0)
    cache_read_tokens: int = checked(check_count, default=0, kw_only=True)
    cache_write_tokens: int = checked(check_count, default=0, kw_only=True)
    reasoning_tokens: int = checked(check_count, default=0, kw_only=True)

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        sums = (
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )
        bounded = sums if sum(sums) <= _MOST else [min(one, _MOST) for one in sums]
        total: Usage = builder(Usage)(*bounded)
        return total

    @classmethod
    def from_provider(cls, usage: object) -> Self:
        """Read the usage that a provider or a framework reports, as a dict or as its object.

        Raises `InvalidValueError` for a shape that cannot be counted right.
        """
        if isinstance(usage, cls):
            return usage
        fields = _fields(usage)
        if fields and fields.keys() <= _OURS:
            return cls(**fields)
        if not (_has(fields, _INPUT) or _has(fields, _OUTPUT)):
            raise InvalidValueError(f"usage: no input or output token count in {usage!r:.80}")
        counted = _with_iterations(fields) if fields.get("iterations") else _counted(fields)
        return counted if isinstance(counted, cls) else cls(**counted.to_dict())


_OURS = {field.name for field in fields_of(Usage)}
_MOST = 2**62 - 1


def _with_iterations(fields: Mapping[str, Any]) -> Usage:
    """Anthropic lists compactions, advisors and declined attempts only under ``iterations``."""
    listed = fields.get("iterations")
    steps = [_fields(step) for step in listed] if isinstance(listed, list | tuple) else []
    has_reply = any(step.get("type") in ("message", "fallback_message") for step in steps)
    reported = _counted(fields)
    total = sum(map(_counted, steps), Usage() if has_reply else reported)
    return total.replace(reasoning_tokens=max(total.reasoning_tokens, reported.reasoning_tokens))


def _counted(fields: Mapping[str, Any]) -> Usage:
    parts = _nonzero(fields)
    read, written, reasoning = (
        _count(parts, _READ),
        _count(parts, _WRITE),
        _count(parts, _REASONING),
    )
    if not (read or written):
        _refuse_unknown(parts, _CACHE_WORDS)
    if not reasoning:
        _refuse_unknown(parts, _REASONING_WORDS)
    prompt = _count(fields, _INPUT) + _count(fields, ("tool_use_prompt_token_count",))
    output = _count(fields, _OUTPUT)
    total, cached = _count(fields, _TOTAL), read + written
    left = total - prompt - output
    if left > 0 and not _has(fields, _INPUT):
        prompt, left = left, 0
    if left > 0:
        cache_beside = left != reasoning and cached in (left, left - reasoning)
    else:
        cache_beside = "prompt_tokens" not in fields and any(map(fields.get, _BESIDE))
    if cache_beside or max(read, written) > prompt > 0:
        prompt, left = prompt + cached, left - cached
    if left > 0:
        # Tokens that are billed, and in neither count, are reasoning that the server hides.
        output, reasoning = output + left, reasoning or left
    elif not total and (reasoning > output > 0 or fields.get("thoughts_token_count")):
        output += reasoning
    return Usage(
        prompt,
        output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=reasoning,
    )


def _nonzero(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is not zero in a report and in its details, as one dict."""
    found = {name: value for name, value in fields.items() if value}
    for details in filter(None, map(fields.get, _DETAILS)):
        for name, value in _fields(details).items():
            if value:
                found.setdefault(name, value)
    if not isinstance(found.get("cache_creation", 0), int):
        del found["cache_creation"]  # Anthropic's is an object.
    return found


def _refuse_unknown(parts: Mapping[str, Any], words: re.Pattern[str]) -> None:
    """Refuse a report whose cache or reasoning count is under a name that is not in the tables."""
    for name, value in parts.items():
        if name not in _KNOWN and type(value) is int and words.search(name):
            raise InvalidValueError(
                f"usage: {name!r:.80} is not a count that statebus knows; pass a statebus.Usage"
            )


def _fields(source: object) -> dict[str, Any]:
    """Return the fields that a dict or any object has set, with their names in snake case."""
    if type(source) is dict or isinstance(source, Mapping):
        items = source
    elif hasattr(source, "model_dump"):
        items = source.model_dump(warnings=False)
    else:
        names = filter(_ATTRIBUTES.match, dir(source))
        items = {name: getattr(source, name, None) for name in names}
    return {_snake(name): value for name, value in items.items() if value is not None}


@functools.lru_cache(maxsize=512)
def _snake(name: object) -> str:
    return _CAPITAL.sub("_", str(name)).lower()


def _has(fields: Mapping[str, Any], names: tuple[str, ...]) -> bool:
    return not fields.keys().isdisjoint(names)


def _count(fields: Mapping[str, Any], names: tuple[str, ...]) -> int:
    """Return the first of these counts that is not zero."""
    for name in names:
        if fields.get(name):
            return check_count(fields[name], name)
    return 0
