"""Trains one DeepFM with PyTorch and with rowferry, and compares speed and memory."""

from pathlib import Path

import harness
from comparison import (
    Case,
    Comparison,
    Figures,
    Headline,
    Setting,
    Setups,
    Table,
    medians,
    peer_script,
    python_package,
    reading,
    take_turns,
    torchrun,
)

ROWS, BATCH, MLPS = 300_000, 4096, ["400,400", "64,32"]
TORCH, TORCH_DDP = "PyTorch, 2 threads", "PyTorch, 2 DDP ranks"
WORKERS, WORKER = "rowferry, 2 workers", "rowferry, 1 worker"
SPEED = "examples_per_second"


def synthetic_log(setting: Setting) -> Path:
    rows = setting.size(ROWS)
    path = harness.SCRATCH / f"synthetic-{rows}.tsv"
    if not path.exists():
        partial = path.with_suffix(".partial")
        harness.run([*peer_script("synthetic_log.py"), partial, str(rows)])
        partial.rename(path)
    return path


def setups(setting: Setting, hidden: str) -> Setups:
    job: harness.Command = [synthetic_log(setting), "--batch", str(BATCH), "--hidden", hidden]
    peer = [*peer_script("deepfm_torch.py"), *job]
    ours: harness.Command = [setting.rowferry, "train", *job, "--json"]
    commands: dict[str, harness.Command] = {
        TORCH_DDP: [*torchrun(2, harness.PEERS / "deepfm_torch.py"), *job],
        WORKERS: [*ours, "-n", "2"],
        TORCH: [*peer, "--threads", "2"],
        WORKER: [*ours, "-n", "1", "--threads", "2"],
    }
    return {name: reading(command, SPEED, "auc", memory=True) for name, command in commands.items()}


def measure(setting: Setting) -> Figures:
    return {hidden: take_turns(setups(setting, hidden), setting.rounds) for hidden in MLPS}


def headline(hidden: str, case: Case, ours: str, rivals: list[str], against: str) -> Headline:
    speeds, auc, memory = (medians(case, field) for field in [SPEED, "auc", "peak_mib"])
    better = max(rivals, key=speeds.__getitem__)
    return Headline(
        f"DeepFM with MLP {hidden}, batch {BATCH}, {ours.removeprefix('rowferry, ')}",
        against,
        [speeds[ours] / speeds[better]],
        f"AUC {auc[ours]:.4f} against {auc[better]:.4f}, "
        f"in {memory[ours] / memory[TORCH]:.2f} of one PyTorch process's memory",
    )


def headlines(figures: Figures) -> list[Headline]:
    return [
        headline(hidden, case, ours, rivals, against)
        for ours, rivals, against in [
            (WORKERS, [TORCH, TORCH_DDP], "PyTorch: the better of DDP and 2 threads"),
            (WORKER, [TORCH], "one PyTorch process; each has 2 threads"),
        ]
        for hidden, case in figures.items()
    ]


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {
                f"MLP {hidden}": name,
                "examples/s": f"{medians(case, SPEED)[name]:,.0f}",
                "range": f"{min(samples[SPEED]):,.0f} to {max(samples[SPEED]):,.0f}",
                "AUC": f"{medians(case, 'auc')[name]:.4f}",
                "peak MiB": f"{medians(case, 'peak_mib')[name]:,.0f}",
            }
            for name, samples in case.items()
        ]
        for hidden, case in figures.items()
    ]


COMPARISON = Comparison(
    name="train",
    title="Training DeepFM",
    rounds=3,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=lambda: [python_package("torch", "PyTorch")],
)
