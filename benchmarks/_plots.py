"""Two pictures: the modes as curves, and every comparison with a peer as bars."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks._measure import US, Row
from benchmarks._report import Result, grouped, number

_BLUE, _GREY = "#0072b2", "#a6a6a6"
_LINES = [(_BLUE, "o"), ("#009e73", "s"), ("#d55e00", "^"), (_GREY, "x")]
_NUMBERS = FuncFormatter(lambda value, _: number(value))


def draw(results: Mapping[str, Result], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figures = [figure for result in results.values() for figure in result["figures"]]
    works = list(grouped(figures, "work", "unit").values())
    curves = [work for work in works if "size" in work[0]]
    contests = [work for work in works if {_is_ours(one) for one in work} == {True, False}]
    _sheet(curves, _curve, 3.3, folder / "modes.png")
    _sheet(contests, _bars, 2.4, folder / "peers.png")


def _is_ours(figure: Row) -> bool:
    return US in figure["subject"].split(",")[0].split()


def _sheet(
    works: Sequence[list[Row]], panel: Callable[[Axes, list[Row]], None], height: float, path: Path
) -> None:
    if not works:
        return
    lines = -(-len(works) // 2)
    sheet = Figure(figsize=(12, height * lines), layout="constrained")
    sheet.get_layout_engine().set(h_pad=0.12, w_pad=0.12)
    for n, work in enumerate(works, 1):
        axes = sheet.add_subplot(lines, 2, n)
        axes.set_title(textwrap.fill(work[0]["work"], 38), fontsize=10, fontweight="bold", pad=8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
        panel(axes, work)
    sheet.savefig(path, dpi=90, metadata={"Software": None})


def _scale(figure: Row) -> str:
    unit = figure["unit"]
    if unit.endswith("/s"):
        return f"{unit}, higher is better"
    return f"{unit}, lower is better"


def _curve(axes: Axes, work: list[Row]) -> None:
    subjects = grouped(work, "subject").items()
    for ((subject,), points), (colour, marker) in zip(subjects, _LINES, strict=False):
        sizes, medians, lows, highs = (
            [point[key] for point in points] for key in ("size", "median", "low", "high")
        )
        axes.loglog(sizes, medians, marker=marker, color=colour, label=subject, fillstyle="none")
        axes.fill_between(sizes, lows, highs, color=colour, alpha=0.15, linewidth=0)
    bottom, top = axes.get_ylim()
    if top / bottom < 30:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.set_ylim(bottom / 1.5, top * 1.5)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(_NUMBERS)
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="messages in the history", ylabel=_scale(work[0]))
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8, frameon=False)


def _bars(axes: Axes, work: list[Row]) -> None:
    bars = axes.barh(
        [one["subject"] for one in work],
        [one["median"] for one in work],
        xerr=[
            [one["median"] - one["low"] for one in work],
            [one["high"] - one["median"] for one in work],
        ],
        color=[_BLUE if _is_ours(one) else _GREY for one in work],
        error_kw={"linewidth": 1},
    )
    axes.bar_label(bars, [number(one["median"]) for one in work], padding=4, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.18)
    medians = [one["median"] for one in work]
    if max(medians) > 30 * min(medians) > 0:
        axes.set(xscale="log", xlim=(min(medians) / 3, max(medians) * 5))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(_NUMBERS)
    axes.set_xlabel(_scale(work[0]), fontsize=9)
