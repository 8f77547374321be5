"""From samples to medians, and from medians to met or missed."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from benchmarks._measure import Row, percentile

#: A figure's work and subject.
Key = tuple[str, str]


@dataclass(frozen=True)
class Target:
    """A bound on a figure's median or, given ``over``, on the ratio of two medians."""

    label: str
    figure: Key
    over: Key | None = None
    must: float | None = None
    aim: float | None = None
    at_least: bool = False

    def judge(self, figures: Iterable[Row]) -> dict[str, Any]:
        by_key = {(figure["work"], figure["subject"]): figure for figure in figures}
        value, unit = by_key[self.figure]["median"], by_key[self.figure]["unit"]
        if self.over is not None:
            value, unit = value / by_key[self.over]["median"], "×"
        verdict = {"label": self.label, "value": value, "unit": unit, "at_least": self.at_least}
        for name, bound in ("must", self.must), ("aim", self.aim):
            verdict[name] = (
                None if bound is None else {"bound": bound, "met": self._meets(value, bound)}
            )
        return verdict

    def _meets(self, value: float, bound: float) -> bool:
        return value >= bound if self.at_least else value <= bound


def summarise(rows: Iterable[Row], targets: Iterable[Target] = ()) -> dict[str, Any]:
    """Give each row its median and quartiles, and judge the targets by them."""
    figures = [
        row
        | {
            "median": statistics.median(row["samples"]),
            "low": percentile(row["samples"], 25),
            "high": -percentile([-sample for sample in row["samples"]], 25),
        }
        for row in rows
    ]
    return {"figures": figures, "targets": [target.judge(figures) for target in targets]}
