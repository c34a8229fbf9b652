"""Times a DLRM with dense embeddings under one AdamW, on two ranks."""

import harness
from comparison import (
    Comparison,
    Figures,
    Headline,
    Settings,
    Table,
    command_setup,
    medians,
    python_package,
    run_interleaved,
    torchrun,
)
from rounding import format_median

from comparisons.pytorch import ROWS

DDP = "DDP over Gloo"
FUSED = "DDP over Gloo, AdamW(fused=True)"
OURS = "rf.distribute, loop unchanged"
SPARSE = "rf.distribute, SparseAdam on the rows"
EARLY = "6 to 15"
# By then, rows have momentum of every age.
LATE = "301 to 400"
# The steps before the timed ones, those that are timed, and each set-up's mode and optimizer.
CASES = {
    EARLY: (
        5,
        10,
        {DDP: ("ddp", "adamw"), FUSED: ("ddp", "fused-adamw"), OURS: ("unchanged", "adamw")},
    ),
    LATE: (300, 100, {OURS: ("unchanged", "adamw"), SPARSE: ("unchanged", "sparse-adam")}),
}


def measure(settings: Settings) -> Figures:
    script = torchrun(2, harness.PEERS / "dlrm_torch.py")
    figures = {}
    for case, (warm_up, steps, modes) in CASES.items():
        flags = [f"--rows={settings.size(ROWS)}", f"--warm-up={warm_up}", f"--steps={steps}"]
        setups = {
            name: command_setup(
                [*script, mode, f"--optimizer={optimizer}", *flags], "step_ms", "loss", memory=True
            )
            for name, (mode, optimizer) in modes.items()
        }
        figures[case] = run_interleaved(setups, settings.rounds)
    return figures


def headlines(figures: Figures) -> list[Headline]:
    early, late = (medians(figures[case], "step_ms") for case in CASES)
    peaks = medians(figures[EARLY], "peak_mib")
    return [
        Headline(
            "PyTorch DLRM under AdamW, loop unchanged",
            peer,
            [early[peer] / max(early[OURS], late[OURS])],
            f"with {peaks[OURS] / peaks[peer]:.0%} of its peak memory",
            in_readme=peer == DDP,
        )
        for peer in (DDP, FUSED)
    ]


def tables(figures: Figures) -> list[Table]:
    rows = [
        {
            "steps": case,
            "set-up": name,
            "step, ms": format_median(samples["step_ms"]),
            "final loss": f"{medians(figures[case], 'loss')[name]:.4f}",
            "peak memory, MiB": format_median(samples["peak_mib"]),
        }
        for case in CASES
        for name, samples in figures[case].items()
    ]
    return [rows]


COMPARISON = Comparison(
    name="adamw",
    title="DLRM under AdamW",
    rounds=3,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=lambda: [python_package("torch", "PyTorch")],
    needs_package=True,
)
