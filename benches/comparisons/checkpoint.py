"""Times saving and loading a table, beside plain I/O of as many bytes in the same process."""

from statistics import median

import harness
from comparison import Comparison, Figures, Headline, Setting, Table, reading, take_turns

BYTES = 2_000_000_000
# Each way, and the field with its plain twin's seconds.
WAYS = {"save": "plain_write_s", "load": "plain_read_s"}


def measure(setting: Setting) -> Figures:
    flags = [f"--size={setting.size(BYTES)}", f"--dir={harness.SCRATCH}", "--json"]
    fields = ["rows", "bytes", "increment_bytes", "increment_s"]
    for way, plain in WAYS.items():
        fields += [f"{way}_s", plain, f"{way}_extra_memory"]
    setup = reading([setting.rowferry, "bench", "checkpoint", *flags], *fields)
    return {"one table": take_turns({"rowferry": setup}, setting.rounds)}


def middle(figures: Figures) -> dict[str, float]:
    return {field: median(values) for field, values in figures["one table"]["rowferry"].items()}


def headlines(figures: Figures) -> list[Headline]:
    found = middle(figures)
    return [
        Headline(task, against, [found[WAYS[way]] / found[f"{way}_s"]])
        for way, task, against in [
            ("save", "Saving a checkpoint", "plainly writing as many bytes"),
            ("load", "Verifying and loading a checkpoint", "plainly reading as many bytes"),
        ]
    ]


def tables(figures: Figures) -> list[Table]:
    found = middle(figures)
    header = [f"{found['rows'] / 1e6:.1f} million rows", "MB", "rowferry, s", "plain I/O, s"]
    header.append("extra memory")

    def row(name: str, size: str, seconds: str, *rest: str) -> dict[str, str]:
        cells = [name, f"{found[size] / 1e6:,.0f}", f"{found[seconds]:.2f}", *rest]
        return dict(zip(header, cells, strict=True))

    full = [
        row(way, "bytes", f"{way}_s", f"{found[plain]:.2f}", f"{found[f'{way}_extra_memory']:.1%}")
        for way, plain in WAYS.items()
    ]
    return [[*full, row("save after 1% changed", "increment_bytes", "increment_s", "", "")]]


COMPARISON = Comparison(
    name="checkpoint",
    title="Checkpoints",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
)
