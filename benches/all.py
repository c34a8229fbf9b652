"""Runs the comparisons, and writes their tables and chart into README.md and docs/.

Each result is stored in benches/results.json as soon as it is measured. Comparisons that are not
named keep their stored results. If ROWFERRY_BINARY names a program, it is timed in place of a new
release build.
"""

import argparse
import datetime
import os
import sys
import time
import traceback
from pathlib import Path

import harness
import pages
import results
from comparison import Comparison, Settings, Unavailable, python_package
from comparisons import (
    adamw,
    allreduce,
    checkpoint,
    export,
    frappe,
    gpu,
    logistic,
    paddle_server,
    pytorch,
    read,
    replicas,
    rows,
    serving,
    spill,
    torchrec,
    train,
    workers,
)
from results import Result

MODULES = [
    train,
    frappe,
    workers,
    logistic,
    read,
    allreduce,
    rows,
    checkpoint,
    spill,
    replicas,
    serving,
    export,
    torchrec,
    pytorch,
    adamw,
    paddle_server,
    gpu,
]
COMPARISONS = {module.COMPARISON.name: module.COMPARISON for module in MODULES}


def measure(comparison: Comparison, rowferry: Path, arguments: argparse.Namespace) -> Result:
    try:
        peers = comparison.peers()
        if comparison.needs_package and arguments.installed:
            python_package("rowferry", "rowferry's Python package")
        elif comparison.needs_package:
            harness.build_package()
    except Unavailable as reason:
        return Result(why_not=str(reason))
    rounds = arguments.rounds or (1 if arguments.quick else comparison.rounds)
    allowed = os.sched_getaffinity(0)
    try:
        harness.pin_to_cores(comparison.cores or len(allowed))
        figures = comparison.measure(Settings(rowferry, rounds, arguments.quick))
        versions = [harness.version(rowferry), *peers]
        today = datetime.date.today().isoformat()
        return Result(figures, harness.hardware(), versions, today, rounds)
    finally:
        os.sched_setaffinity(0, allowed)


def run(name: str, rowferry: Path, root: Path, arguments: argparse.Namespace) -> bool:
    """Measures, stores and publishes one comparison. Returns whether all went well."""
    comparison = COMPARISONS[name]
    start = time.monotonic()
    harness.progress(f"== {name}")
    try:
        result = measure(comparison, rowferry, arguments)
        stored = results.load(root)
        if not result.figures and name in stored and stored[name].figures:
            harness.progress(f"keeping the result of {stored[name].date}")
        else:
            results.save(root, stored | {name: result})
        publish(root)
        print(f"{pages.section(comparison, result)}\n", flush=True)
        return True
    except harness.Failed as failure:
        harness.progress(str(failure))
    except Exception:  # noqa: BLE001 - a broken comparison must not stop the others
        traceback.print_exc()
    finally:
        harness.progress(f"== {name} took {time.monotonic() - start:.0f} s")
    return False


def publish(root: Path) -> str:
    return pages.publish(root, list(COMPARISONS.values()), results.load(root))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(COMPARISONS)}; by default all"
    )
    parser.add_argument("--rounds", type=int, help="runs of each set-up, in place of the default")
    parser.add_argument(
        "--quick", action="store_true", help="try small workloads, and write only under target/"
    )
    parser.add_argument(
        "--render", action="store_true", help="measure nothing, and write from the stored results"
    )
    parser.add_argument(
        "--installed", action="store_true", help="time the Python package as it is installed"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in COMPARISONS]:
        parser.error(f"{unknown[0]} is not a comparison; choose from {', '.join(COMPARISONS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    root = harness.SCRATCH / "quick" if arguments.quick else harness.ROOT
    publish(root)  # a page without its markers fails now, not after the measuring
    failed = []
    if not arguments.render:
        harness.SCRATCH.mkdir(parents=True, exist_ok=True)
        rowferry = harness.build_rowferry()
        names = arguments.names or list(COMPARISONS)
        for name in names:
            if not run(name, rowferry, root, arguments):
                failed.append(name)
    print(f"{publish(root)}\n\nWrote {pages.README}, {pages.PAGE} and {pages.CHART} in {root}")
    if failed:
        sys.exit(f"these failed; name them to run them again: {' '.join(failed)}")


if __name__ == "__main__":
    main()
