"""Writes the results into the marked regions of the README and of the page on benchmarks."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import chart
import harness
from comparison import Comparison, Headline
from results import Result

README, PAGE, CHART = Path("README.md"), Path("docs/benchmarks.md"), Path("docs/speed.svg")
NEVER_RUN = Result(why_not="no result is stored")


def publish(root: Path, comparisons: Sequence[Comparison], results: Mapping[str, Result]) -> str:
    """Writes the pages and the chart under `root`, and returns the headline table."""
    found = [(comparison, results.get(comparison.name, NEVER_RUN)) for comparison in comparisons]
    lines: list[Headline] = []
    machines = defaultdict(list)
    for comparison, result in found:
        if result.figures:
            lines += comparison.headlines(result.figures)
            machines[result.hardware].append(f"`{comparison.name}`")
        else:
            lines.append(Headline(comparison.title, "", [], f"not run: {result.why_not}"))

    summary = harness.markdown_table([headline_row(line) for line in lines])
    for machine, names in machines.items():
        subject = "Measured" if len(machines) == 1 else f"{', '.join(names)}: measured"
        summary += f"\n\n{subject} on {machine}."
    sections = {comparison.name: section(comparison, result) for comparison, result in found}
    (root / CHART).parent.mkdir(parents=True, exist_ok=True)
    (root / CHART).write_text(chart.draw(lines))
    rewrite(root, README, {"headline": summary})
    rewrite(root, PAGE, {"headline": summary} | sections)
    return summary


def headline_row(line: Headline) -> dict[str, str]:
    parts = [chart.in_words(line.speedups)] if line.speedups else []
    if line.speedups and min(line.speedups) < 1:
        parts = [f"**{parts[0]}**"]
    verdict = ", ".join(filter(None, [*parts, line.remark]))
    return {"Task": line.task, "Against": line.against, "rowferry's speed": verdict}


def section(comparison: Comparison, result: Result) -> str:
    if not result.figures:
        return f"Not run: {result.why_not}."
    rounds = "1 round" if result.rounds == 1 else f"The median of {result.rounds} rounds"
    versions = ", ".join(result.versions)
    tables = map(harness.markdown_table, comparison.tables(result.figures))
    return "\n\n".join([*tables, f"{rounds}, on {result.hardware}. {versions}; {result.date}."])


def rewrite(
    root: Path, page: Path, regions: Mapping[str, str], script: str = "benches/all.py"
) -> None:
    """Writes the page under `root`, with new text between the marks of each of the regions."""
    text = (harness.ROOT / page).read_text()
    for name, content in regions.items():
        start, end = f"<!-- {script}: {name} -->", "<!-- end -->"
        region = re.search(f"{re.escape(start)}((?:(?!<!--).)*){end}", text, re.DOTALL)
        if not region:
            raise harness.Failed(f"{page} needs the line {start}, and after it {end}")
        text = f"{text[: region.start(1)]}\n\n{content}\n\n{text[region.end(1) :]}"
    (root / page).parent.mkdir(parents=True, exist_ok=True)
    (root / page).write_text(text)
