"""Results as Markdown tables, padded so that they also read well in a terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks._measure import Row

Result = Mapping[str, Any]
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(value: float) -> str:
    """Round to three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    if abs(rounded) >= 100:
        return f"{rounded:,.0f}"
    return f"{rounded:.9f}".rstrip("0").rstrip(".")


def grouped(figures: Iterable[Row], *keys: str) -> dict[tuple, list[Row]]:
    groups: dict[tuple, list[Row]] = {}
    for figure in figures:
        groups.setdefault(tuple(figure[key] for key in keys), []).append(figure)
    return groups


def figures(result: Result) -> str:
    if "error" in result:
        return f"FAILED. {result['error']}"
    found = result["figures"]
    if all("size" in figure for figure in found):
        return _curves(found)
    lines = [
        [work if n == 0 else "", one["subject"], _amount(one["median"], one["unit"]), _spread(one)]
        for (work,), group in grouped(found, "work").items()
        for n, one in enumerate(group)
    ]
    return _table(["Work", "Subject", "Median", "Quartiles"], lines)


def targets(results: Mapping[str, Result]) -> str:
    lines = []
    for name, result in results.items():
        if "error" in result:
            lines.append([name, "**FAILED**", "", ""])
        for one in result["targets"]:
            measured = _amount(one["value"], one["unit"])
            lines.append([one["label"], measured, _bound(one, "must"), _bound(one, "aim")])
    return _table(["Target", "Measured", "Must reach", "Aim"], lines)


def fill(page: str, results: Result) -> str:
    """Rewrite what stands between ``<!-- figures: NAME -->`` and ``<!-- end -->``.

    A name is a benchmark, ``machine``, ``plot_`` and the name of a plot, or
    ``others`` for the benchmarks that have no block of their own.
    """
    done = results["benchmarks"]
    placed = {match[2] for match in _BLOCK.finditer(page)}
    blocks = {name: figures(result) for name, result in done.items()}
    blocks["others"] = "\n\n".join(text for name, text in blocks.items() if name not in placed)
    blocks["machine"] = _table(["Part", "Measured on"], list(results["machine"].items()))
    blocks["plot_modes"] = "![The three modes as the history grows](plots/modes.png)"
    blocks["plot_peers"] = "![statebus beside its peers](plots/peers.png)"
    return _BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}", page)


def _curves(found: Sequence[Row]) -> str:
    sizes = sorted({figure["size"] for figure in found})
    lines = []
    for (work, unit), group in grouped(found, "work", "unit").items():
        for n, ((subject,), points) in enumerate(grouped(group, "subject").items()):
            cells = {point["size"]: _with_spread(point) for point in points}
            title = f"{work} ({unit})" if n == 0 else ""
            lines.append([title, subject, *(cells.get(size, "not run") for size in sizes)])
    return _table(["Work", "Subject", *(f"At {size:,}" for size in sizes)], lines)


def _amount(value: float, unit: str) -> str:
    return f"{number(value)}{'' if unit[:1] in '×%/' else ' '}{unit}"


def _spread(figure: Row) -> str:
    if len(figure["samples"]) == 1:
        return "one sample"
    return f"{number(figure['low'])}–{number(figure['high'])}"


def _with_spread(figure: Row) -> str:
    median = number(figure["median"])
    return median if len(figure["samples"]) == 1 else f"{median} ({_spread(figure)})"


def _bound(verdict: Result, level: str) -> str:
    if verdict[level] is None:
        return ""
    sign = "≥" if verdict["at_least"] else "≤"
    outcome = "met" if verdict[level]["met"] else "**MISSED**" if level == "must" else "missed"
    return f"{sign} {_amount(verdict[level]['bound'], verdict['unit'])}: {outcome}"


def _table(head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *lines, strict=True)]
    ruled = [head, ["-" * width for width in widths], *lines]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled)
