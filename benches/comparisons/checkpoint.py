"""Times saving and loading a table, beside plain I/O of as many bytes in the same process."""

from statistics import median

import harness
from comparison import (
    Comparison,
    Figures,
    Headline,
    Settings,
    Table,
    command_setup,
    run_interleaved,
)
from rounding import format_median

BYTES = 2_000_000_000
# Each operation, and the field that has the seconds of plain I/O of as many bytes.
PLAIN_IO = {"save": "plain_write_s", "load": "plain_read_s"}


def measure(settings: Settings) -> Figures:
    flags = [f"--size={settings.size(BYTES)}", f"--dir={harness.SCRATCH}", "--json"]
    fields = ["rows", "bytes", "increment_bytes", "increment_s"]
    for operation, plain in PLAIN_IO.items():
        fields += [f"{operation}_s", plain, f"{operation}_extra_memory"]
    setup = command_setup([settings.rowferry, "bench", "checkpoint", *flags], *fields)
    return {"one table": run_interleaved({"rowferry": setup}, settings.rounds)}


def field_medians(figures: Figures) -> dict[str, float]:
    return {field: median(values) for field, values in figures["one table"]["rowferry"].items()}


def headlines(figures: Figures) -> list[Headline]:
    found = field_medians(figures)
    save = found["plain_write_s"] / found["save_s"]
    load = found["plain_read_s"] / found["load_s"]
    return [
        Headline("Saving a checkpoint", "a plain write of as many bytes", [save]),
        Headline("Verifying and loading a checkpoint", "a plain read of as many bytes", [load]),
    ]


def tables(figures: Figures) -> list[Table]:
    samples = figures["one table"]["rowferry"]
    found = field_medians(figures)

    def row(
        name: str, size: str, seconds: str, plain: str = "", memory: str = ""
    ) -> dict[str, str]:
        return {
            f"{found['rows'] / 1e6:.1f} million rows": name,
            "MB": f"{found[size] / 1e6:,.0f}",
            "rowferry, s": format_median(samples[seconds]),
            "plain I/O, s": format_median(samples[plain]) if plain else "",
            "extra memory": f"{found[memory]:.1%}" if memory else "",
        }

    rows = [
        row(operation, "bytes", f"{operation}_s", plain, f"{operation}_extra_memory")
        for operation, plain in PLAIN_IO.items()
    ]
    rows.append(row("save after 1% of the rows changed", "increment_bytes", "increment_s"))
    return [rows]


COMPARISON = Comparison(
    name="checkpoint",
    title="checkpoints",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
)
