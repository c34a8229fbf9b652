"""Times a DLRM and `dist.all_reduce` on two ranks, with Gloo and with rowferry."""

from functools import partial

import harness
from comparison import (
    Case,
    Comparison,
    Figures,
    Headline,
    Settings,
    Table,
    command_setup,
    medians,
    peer_script,
    python_package,
    run_interleaved,
    torchrun,
)
from rounding import format_median

from comparisons import allreduce

ROWS = 10_000_000
STEPS = 40
BATCHES = ["4096", "1024"]
DDP = "DDP over Gloo"
UNCHANGED = "rf.distribute, loop unchanged"
MODES = {
    DDP: "ddp",
    "DDP over rowferry's backend": "backend",
    UNCHANGED: "unchanged",
    "rf.distribute and job.prefetch": "prefetch",
}
ALL_REDUCE = "dist.all_reduce"


def dlrm(settings: Settings, batch: str) -> Case:
    script = torchrun(2, harness.PEERS / "dlrm_torch.py")
    flags = [f"--batch={batch}", f"--rows={settings.size(ROWS)}", f"--steps={settings.size(STEPS)}"]
    setups = {
        name: command_setup([*script, mode, *flags], "step_ms", "loss", "copies")
        for name, mode in MODES.items()
    }
    return run_interleaved(setups, settings.rounds)


def all_reduce(settings: Settings) -> Case:
    script = peer_script("allreduce_torch.py")
    setups = {
        name: partial(allreduce.microseconds, [*script, f"--backend={name.lower()}"])
        for name in ["Gloo", "rowferry"]
    }
    return run_interleaved(setups, settings.rounds)


def measure(settings: Settings) -> Figures:
    return {batch: dlrm(settings, batch) for batch in BATCHES} | {ALL_REDUCE: all_reduce(settings)}


def headlines(figures: Figures) -> list[Headline]:
    steps = [medians(figures[batch], "step_ms") for batch in BATCHES]
    all_reduce_speedups = [
        allreduce.speedup(figures[ALL_REDUCE], "rowferry", ["Gloo"], size)
        for size in allreduce.SIZES
    ]
    lines = []
    for mode in MODES:
        if mode != DDP:
            speedups = [times[DDP] / times[mode] for times in steps]
            lines.append(
                Headline(f"PyTorch DLRM: {mode}", DDP, speedups, in_readme=mode == UNCHANGED)
            )
    lines.append(Headline(f"PyTorch's {ALL_REDUCE} on one host", "Gloo", all_reduce_speedups))
    return lines


def tables(figures: Figures) -> list[Table]:
    steps = [
        {
            "batch": batch,
            "set-up": name,
            "step, ms": format_median(figures[batch][name]["step_ms"]),
            "final loss": f"{medians(figures[batch], 'loss')[name]:.4f}",
            "copies of the tables in memory": f"{medians(figures[batch], 'copies')[name]:.2f}",
        }
        for batch in BATCHES
        for name in MODES
    ]
    return [steps, allreduce.times_table(f"`{ALL_REDUCE}`, µs", figures[ALL_REDUCE])]


COMPARISON = Comparison(
    name="pytorch",
    title="DLRM in PyTorch",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=lambda: [python_package("torch", "PyTorch")],
    needs_package=True,
)
