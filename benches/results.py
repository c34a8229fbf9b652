"""The stored results, from which the tables and the chart are drawn."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from comparison import Figures

FILE = Path("benches", "results.json")


@dataclass(frozen=True)
class Result:
    figures: Figures = field(default_factory=dict)
    hardware: str = ""
    versions: list[str] = field(default_factory=list)
    date: str = ""
    rounds: int = 0
    why_not: str = ""
    """Why there are no figures."""


def load(root: Path) -> dict[str, Result]:
    if not (root / FILE).exists():
        return {}
    return {name: Result(**found) for name, found in json.loads((root / FILE).read_text()).items()}


def save(root: Path, results: dict[str, Result]) -> None:
    text = json.dumps({name: asdict(results[name]) for name in sorted(results)}, indent=1)
    # An innermost object, which is one set-up's samples, goes on one line.
    text = re.sub(r"\{[^{}]*\}", lambda found: json.dumps(json.loads(found[0])), text)
    (root / FILE).parent.mkdir(parents=True, exist_ok=True)
    (root / FILE).write_text(text + "\n")
