"""Dollars, from the table that comes inside genai-prices. Nothing here asks it to update.

The library takes longer to price a call than the catalog takes to store one. But within one tier
of one price list, a price is linear in the counts. So the library prices five calls there, and the
rest follow from those.
"""

import functools
from datetime import datetime
from types import ModuleType
from typing import Any

from statebus import Usage

_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@functools.cache
def library() -> ModuleType | None:
    """Import genai-prices if it is installed. That is slow, so do it off the event loop."""
    try:
        import genai_prices
    except ImportError:
        return None
    return genai_prices


def dollars(usage: Usage, provider: str | None, model: str | None, at: datetime) -> float | None:
    """Return what one call cost at that time, or None if that is not known."""
    if not model or (prices := library()) is None:
        return None
    if usage.cache_read_tokens + usage.cache_write_tokens > usage.input_tokens:
        return None
    known = _model(prices, provider, model)
    return None if known is None else known.price(usage, at)


class _Tariff:
    """One price list of one model."""

    def __init__(self, library: ModuleType, prices: Any) -> None:
        self._library, self._prices = library, prices
        tiers = (tier for price in vars(prices).values() for tier in getattr(price, "tiers", ()))
        #: The fewest input tokens of each tier, the highest first.
        self._floors = sorted({tier.start + 1 for tier in tiers}, reverse=True)
        self._rates: dict[int, list[float]] = {}

    def price(self, usage: Usage) -> float | None:
        # A model that is listed without a price for tokens would come out as free.
        if self._prices.input_mtok is None and self._prices.output_mtok is None:
            return None
        floor = next((floor for floor in self._floors if usage.input_tokens >= floor), 1)
        if floor not in self._rates:
            self._rates[floor] = self._measure(floor)
        fixed, input, output, read, written = self._rates[floor]
        cached = usage.cache_read_tokens * read + usage.cache_write_tokens * written
        return round(fixed + usage.input_tokens * input + usage.output_tokens * output + cached, 12)

    def _measure(self, floor: int) -> list[float]:
        """Return what a call costs in itself, and then what one more of each count adds."""

        def cost(one_more: str | None) -> Any:
            counts = {name: int(name == one_more) for name in _COUNTS}
            counts["input_tokens"] += floor
            return self._prices.calc_price(self._library.Usage(**counts))["total_price"]

        base = cost(None)
        rates = [cost(name) - base for name in _COUNTS]
        return [float(rate) for rate in (base - floor * rates[0], *rates)]


class _Model:
    def __init__(self, library: ModuleType, info: Any) -> None:
        self._library, self._info = library, info
        self._tariffs: dict[int, _Tariff] = {}

    def price(self, usage: Usage, at: datetime) -> float | None:
        try:
            prices = self._info.get_prices(at)
            if id(prices) not in self._tariffs:
                self._tariffs[id(prices)] = _Tariff(self._library, prices)
            return self._tariffs[id(prices)].price(usage)
        except (ValueError, ArithmeticError):  # It needs counts that a `Usage` does not have.
            return None


@functools.lru_cache(maxsize=256)
def _model(library: ModuleType, provider: str | None, model: str) -> _Model | None:
    # Many servers speak OpenAI's protocol, and their replies are recorded as from "openai". Then
    # the model's name alone must say whose it is.
    for seller in (provider, None) if provider == "openai" else (provider,):
        try:
            found = library.calc_price(library.Usage(), model, provider_id=seller)
        except (LookupError, ValueError):
            continue
        return _Model(library, found.model)
    return None
