"""Times a DLRM and `dist.all_reduce` on two ranks, with Gloo and with rowferry."""

from functools import partial

import harness
from comparison import (
    Case,
    Comparison,
    Figures,
    Headline,
    Setting,
    Table,
    medians,
    peer_script,
    python_package,
    reading,
    take_turns,
    torchrun,
)

from comparisons import allreduce

ROWS, STEPS, BATCHES = 10_000_000, 40, ["4096", "1024"]
DDP = "DDP over Gloo"
WAYS = {
    DDP: "ddp",
    "DDP over rowferry's backend": "backend",
    "rf.distribute, loop unchanged": "unchanged",
    "rf.distribute and job.prefetch": "prefetch",
}
ALL_REDUCE = "dist.all_reduce"


def dlrm(setting: Setting, batch: str) -> Case:
    script = torchrun(2, harness.PEERS / "dlrm_torch.py")
    flags = [f"--batch={batch}", f"--rows={setting.size(ROWS)}", f"--steps={setting.size(STEPS)}"]
    setups = {
        name: reading([*script, way, *flags], "step_ms", "loss", "copies")
        for name, way in WAYS.items()
    }
    return take_turns(setups, setting.rounds)


def all_reduce(setting: Setting) -> Case:
    script = peer_script("allreduce_torch.py")
    setups = {
        name: partial(allreduce.microseconds, [*script, f"--backend={name.lower()}"])
        for name in ["Gloo", "rowferry"]
    }
    return take_turns(setups, setting.rounds)


def measure(setting: Setting) -> Figures:
    return {batch: dlrm(setting, batch) for batch in BATCHES} | {ALL_REDUCE: all_reduce(setting)}


def headlines(figures: Figures) -> list[Headline]:
    steps = [medians(figures[batch], "step_ms") for batch in BATCHES]
    sums = [
        allreduce.speedup(figures[ALL_REDUCE], "rowferry", ["Gloo"], size)
        for size in allreduce.SIZES
    ]
    return [
        Headline(f"PyTorch DLRM: {way}", DDP, [times[DDP] / times[way] for times in steps])
        for way in reversed(WAYS)
        if way != DDP
    ] + [Headline(f"PyTorch's {ALL_REDUCE} on one host", "Gloo", sums)]


def tables(figures: Figures) -> list[Table]:
    steps = [
        {
            "batch": batch,
            "set-up": name,
            "step, ms": f"{medians(figures[batch], 'step_ms')[name]:.1f}",
            "last loss": f"{medians(figures[batch], 'loss')[name]:.4f}",
            "copies of rows and state": f"{medians(figures[batch], 'copies')[name]:.2f}",
        }
        for batch in BATCHES
        for name in WAYS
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
