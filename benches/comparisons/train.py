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
    on_one_core,
    peer_script,
    python_package,
    reading,
    take_turns,
    torchrun,
)

ROWS, BATCH, MLPS = 300_000, 4096, ["400,400", "64,32"]
TORCH, TORCH_DDP, TORCH_ALONE = "PyTorch, 2 threads", "PyTorch, 2 DDP ranks", "PyTorch, one core"
WORKERS, WORKER = "rowferry, 2 workers", "rowferry, 1 worker with 2 threads"
WORKER_ALONE = "rowferry, one core"
SPEED = "examples_per_second"

# Each set-up of ours, and the peers of which it must beat the better.
RIVALS = {WORKERS: [TORCH, TORCH_DDP], WORKER: [TORCH], WORKER_ALONE: [TORCH_ALONE]}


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
        TORCH_ALONE: on_one_core([*peer, "--threads", "1"]),
        WORKER_ALONE: on_one_core([*ours, "-n", "1", "--threads", "1"]),
    }
    return {name: reading(command, SPEED, "auc", memory=True) for name, command in commands.items()}


def measure(setting: Setting) -> Figures:
    return {hidden: take_turns(setups(setting, hidden), setting.rounds) for hidden in MLPS}


def speedup(case: Case, ours: str) -> float:
    speeds = medians(case, SPEED)
    return speeds[ours] / max(speeds[peer] for peer in RIVALS[ours])


def headlines(figures: Figures) -> list[Headline]:
    lines = []
    for hidden, case in figures.items():
        speeds, auc, memory = (medians(case, field) for field in [SPEED, "auc", "peak_mib"])
        better = max(RIVALS[WORKERS], key=speeds.__getitem__)
        lines.append(
            Headline(
                f"DeepFM with MLP {hidden}, 2 workers",
                "PyTorch: the better of DDP and 2 threads",
                [speedup(case, WORKERS)],
                f"AUC {auc[WORKERS]:.4f} against {auc[better]:.4f}, "
                f"in {memory[WORKERS] / memory[TORCH]:.2f} of one PyTorch process's memory",
            )
        )
    for ours, means in [(WORKER, "with 2 threads"), (WORKER_ALONE, "on one core")]:
        speedups = [speedup(case, ours) for case in figures.values()]
        lines.append(
            Headline(f"Both DeepFMs, 1 worker {means}", f"one PyTorch process {means}", speedups)
        )
    return lines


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
