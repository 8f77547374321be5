"""Run statebus beside its peers, and compare the figures with their targets."""

import argparse
import json
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import _machine, _report, _runner


def main() -> int:
    options = _parse()
    store = options.out / "results.json"
    results = _earlier_results(store, options.tiny)
    if options.publish:
        return _publish(results, options.publish)
    chosen = options.names or _runner.names()
    folder = _machine.folder_on_disk()
    if folder is None and not options.tiny:
        sys.exit("The temporary folder is in memory, where fsync is free. Set TMPDIR to a disk.")
    folder = folder or tempfile.gettempdir()
    results["machine"] = _machine.describe(folder)
    fresh = {}
    with ThreadPoolExecutor(2) as pool:
        # Only a tiny run, whose timings mean nothing, may share the machine with itself.
        each = pool.map if options.tiny else map
        outcomes = each(lambda name: _runner.run(name, options.tiny, folder), chosen)
        for name, result in zip(chosen, outcomes, strict=True):
            fresh[name] = result | {"tiny": options.tiny}
            print(
                f"## {name} ({result['seconds']:.0f} s)\n\n{_report.figures(result)}\n", flush=True
            )
            known = results["benchmarks"] | fresh
            results["benchmarks"] = {name: known[name] for name in _runner.names() if name in known}
            store.write_text(json.dumps(results, indent=1))
    print(f"## targets\n\n{_report.targets(fresh)}\n")
    if options.tiny:
        print("This was a tiny run: it shows that the benchmarks work, and nothing about speed.")
    _plot(results, options.out)
    print(f"Results are in {store}")
    return int(any("error" in result for result in fresh.values()))


def _earlier_results(store: Path, tiny: bool) -> dict[str, Any]:
    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        results = json.loads(store.read_text()) if store.exists() else {"benchmarks": {}}
        has_full = any(not result["tiny"] for result in results["benchmarks"].values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(f"Cannot use {store}: {error}")
    if tiny and has_full:
        sys.exit(f"A tiny run would replace full-size results in {store}. Choose another --out.")
    return results


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = ", ".join(_runner.names())
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"run these and keep the other results: {known}"
    )
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for results and plots (default: benchmark-results)"
    )
    parser.add_argument(
        "--publish",
        type=Path,
        nargs="?",
        const=_runner.ROOT / "docs" / "reference" / "performance.md",
        metavar="PAGE",
        help="run nothing; rewrite the tables and plots of the performance page from the results",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in _runner.names()]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {known}")
    if options.publish and (options.names or options.tiny):
        parser.error("--publish runs nothing; run the benchmarks first, then publish")
    options.out = options.out or Path("benchmark-results", "tiny" if options.tiny else "")
    return options


def _publish(results: dict[str, Any], page: Path) -> int:
    done = results["benchmarks"]
    usable = {name for name, result in done.items() if result["figures"] and not result["tiny"]}
    if lacking := " ".join(name for name in _runner.names() if name not in usable):
        sys.exit(f"Some full-size results are missing. Run: python -m benchmarks {lacking}")
    page.write_text(_report.fill(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    _plot(results, page.parent / "plots")
    print(f"Rewrote {page}")
    return 0


def _plot(results: dict[str, Any], folder: Path) -> None:
    if find_spec("matplotlib") is None:
        print("No plots were drawn: matplotlib comes with the bench extra.")
        return
    from benchmarks import _plots

    _plots.draw(results["benchmarks"], folder)


if __name__ == "__main__":
    # End as on Ctrl-C, so that a running benchmark and its servers end too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
