"""Runs benches/gpu.py: a DLRM step on one GPU and, where there are several, allreduce."""

import sys
from functools import cache

import harness
from comparison import (
    Comparison,
    Figures,
    Headline,
    Settings,
    Table,
    Unavailable,
    medians,
    python_package,
    torchrun,
)
from rounding import format_median

SCRIPT = harness.ROOT / "benches" / "gpu.py"
ROWS = 10_000_000
DLRM = "DLRM step, "
FIND_GPUS = """
import json, torch
for index in range(torch.cuda.device_count()):
    print(json.dumps({"name": torch.cuda.get_device_name(index)}))
"""


@cache
def gpus() -> list[str]:
    found = harness.run([sys.executable, "-c", FIND_GPUS], watch_memory=False)
    return [record["name"] for record in found.records]


def peers() -> list[str]:
    torch = python_package("torch", "PyTorch")
    if not gpus():
        raise Unavailable("the machine has no GPU")
    return [f"{torch} on {len(gpus())} × {gpus()[0]}"]


def measure(settings: Settings) -> Figures:
    commands: list[harness.Command] = [
        [sys.executable, SCRIPT, "dlrm", f"--rows={settings.size(ROWS)}"]
    ]
    if len(gpus()) > 1:
        commands.append([*torchrun(len(gpus()), SCRIPT), "allreduce"])
    figures: Figures = {}
    # The two sides take their turns inside the script.
    for command in commands * settings.rounds:
        for record in harness.run(command, watch_memory=False).records:
            if record["device"] != "cuda":
                raise harness.Failed("rowferry did not use the GPU; see `rowferry doctor`")
            case = figures.setdefault(
                record["case"], {"PyTorch": {"ms": []}, "rowferry": {"ms": []}}
            )
            for name, samples in case.items():
                samples["ms"].append(record[f"{name.lower()}_ms"])
    return figures


def headlines(figures: Figures) -> list[Headline]:
    times = {name: medians(case, "ms") for name, case in figures.items()}
    speedups = {name: time["PyTorch"] / time["rowferry"] for name, time in times.items()}
    lines = [
        Headline("DLRM on a GPU, rows on the host", name.removeprefix(DLRM), [speedups.pop(name)])
        for name in times
        if name.startswith(DLRM)
    ]
    if speedups:
        lines.append(Headline("Allreduce on GPUs", "PyTorch's NCCL backend", [*speedups.values()]))
    return lines


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {"ms": what} | {name: format_median(samples["ms"]) for name, samples in case.items()}
            for what, case in figures.items()
        ]
    ]


COMPARISON = Comparison(
    name="gpu",
    title="DLRM and allreduce on GPUs",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
    needs_package=True,
    cores=None,
)
