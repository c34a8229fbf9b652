"""Writes the results into the marked regions of the README and of the page on benchmarks."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import chart
import harness
from comparison import Comparison, Headline
from results import Result
from rounding import format_speedups

README = Path("README.md")
PAGE = Path("docs/benchmarks.md")
CHART = Path("docs/speed.svg")
NEVER_RUN = Result(why_not="no result is stored")


def publish(root: Path, comparisons: Sequence[Comparison], results: Mapping[str, Result]) -> str:
    """Writes the pages and the chart under `root`, and returns the table of all speed-ups."""
    sections = {}
    lines: list[Headline] = []
    machines = defaultdict(list)
    for comparison in comparisons:
        result = results.get(comparison.name, NEVER_RUN)
        sections[comparison.name] = section(comparison, result)
        if result.figures:
            own_lines = comparison.headlines(result.figures)
            lines += own_lines
            if any(line.in_readme for line in own_lines):
                machines[result.hardware].append(comparison.title)

    in_readme = [line for line in lines if line.in_readme]
    others = [line for line in lines if not line.in_readme]
    (root / CHART).parent.mkdir(parents=True, exist_ok=True)
    (root / CHART).write_text(chart.draw(in_readme))
    rewrite(root, README, {"headline": f"{speedup_table(in_readme)}\n\n{hardware_note(machines)}"})
    rewrite(root, PAGE, {"headline": speedup_table(others)} | sections)
    return speedup_table(lines)


def speedup_table(lines: Sequence[Headline]) -> str:
    rows = []
    for line in lines:
        speed = format_speedups(line.speedups)
        if min(line.speedups) < 1:
            speed = f"**{speed}**"
        if line.remark:
            speed += f", {line.remark}"
        rows.append({"Task": line.task, "Compared with": line.against, "rowferry's speed": speed})
    return harness.markdown_table(rows) if rows else "No result is stored."


def hardware_note(titles_by_machine: Mapping[str, Sequence[str]]) -> str:
    return "\n".join(
        f"- Measured on {machine}: {', '.join(titles)}."
        for machine, titles in titles_by_machine.items()
    )


def section(comparison: Comparison, result: Result) -> str:
    if not result.figures:
        return f"Not run: {result.why_not}."
    subject = (
        "This is one round"
        if result.rounds == 1
        else f"These are medians of {result.rounds} rounds"
    )
    versions = ", ".join(result.versions)
    tables = map(harness.markdown_table, comparison.tables(result.figures))
    return "\n\n".join([*tables, f"{subject} on {result.hardware} ({versions}; {result.date})."])


def rewrite(
    root: Path, page: Path, regions: Mapping[str, str], script: str = "benches/all.py"
) -> None:
    """Writes the page under `root`, with new text between the markers of each of the regions."""
    text = (harness.ROOT / page).read_text()
    for name, content in regions.items():
        start = f"<!-- {script}: {name} -->"
        end = "<!-- end -->"
        region = re.search(f"{re.escape(start)}((?:(?!<!--).)*){end}", text, re.DOTALL)
        if not region:
            raise harness.Failed(f"{page} needs the line {start}, and after it {end}")
        text = f"{text[: region.start(1)]}\n\n{content}\n\n{text[region.end(1) :]}"
    (root / page).parent.mkdir(parents=True, exist_ok=True)
    (root / page).write_text(text)
