"""Trains one DeepFM with PyTorch and with rowferry, and compares speed and memory."""

from pathlib import Path

import harness
from comparison import (
    Comparison,
    Figures,
    Headline,
    Settings,
    Setups,
    Table,
    command_setup,
    medians,
    peer_script,
    python_package,
    run_interleaved,
    torchrun,
)
from rounding import format_median, format_range

ROWS = 300_000
BATCH = 4096
MLPS = ["400,400", "64,32"]
TORCH = "PyTorch, 2 threads"
TORCH_DDP = "PyTorch, 2 DDP ranks"
TWO_WORKERS = "rowferry, 2 workers"
ONE_WORKER = "rowferry, 1 worker"
SPEED = "examples_per_second"
PLAIN = ["--norm", "none", "--dropout", "0", "--l2", "0", "--epochs", "1"]


def synthetic_log(settings: Settings) -> Path:
    rows = settings.size(ROWS)
    path = harness.SCRATCH / f"synthetic-{rows}.tsv"
    if not path.exists():
        partial = path.with_suffix(".partial")
        harness.run([*peer_script("synthetic_log.py"), partial, str(rows)])
        partial.rename(path)
    return path


def plain_training(settings: Settings) -> harness.Command:
    """Trains on the rows that the peers do. The last tenth is a file, so that it is only scored."""
    log = synthetic_log(settings)
    train, test = log.with_suffix(".train.tsv"), log.with_suffix(".test.tsv")
    lines = log.read_bytes().splitlines(keepends=True)
    end = len(lines) - len(lines) // 10
    train.write_bytes(b"".join(lines[:end]))
    test.write_bytes(b"".join(lines[end:]))
    return [settings.rowferry, "train", train, "--test", test, *PLAIN, "--json"]


def setups(settings: Settings, hidden: str) -> Setups:
    shape = ["--batch", str(BATCH), "--hidden", hidden]
    job: harness.Command = [synthetic_log(settings), *shape]
    peer = [*peer_script("deepfm_torch.py"), *job]
    ours: harness.Command = [*plain_training(settings), *shape]
    commands: dict[str, harness.Command] = {
        TORCH_DDP: [*torchrun(2, harness.PEERS / "deepfm_torch.py"), *job],
        TWO_WORKERS: [*ours, "-n", "2"],
        TORCH: [*peer, "--threads", "2"],
        ONE_WORKER: [*ours, "-n", "1", "--threads", "2"],
    }
    return {
        name: command_setup(command, SPEED, "auc", memory=True)
        for name, command in commands.items()
    }


def measure(settings: Settings) -> Figures:
    return {hidden: run_interleaved(setups(settings, hidden), settings.rounds) for hidden in MLPS}


def headlines(figures: Figures) -> list[Headline]:
    def headline(ours: str, rivals: list[str], against: str) -> Headline:
        speedups = []
        memory_shares = []
        auc_gaps = []
        for case in figures.values():
            speeds = medians(case, SPEED)
            memory = medians(case, "peak_mib")
            auc = medians(case, "auc")
            speedups.append(speeds[ours] / max(speeds[rival] for rival in rivals))
            memory_shares.append(memory[ours] / memory[TORCH])
            auc_gaps.append(abs(auc[ours] - auc[TORCH]))
        return Headline(
            f"Training DeepFM at batch {BATCH}, {ours.removeprefix('rowferry, ')}",
            against,
            speedups,
            f"with AUC within {max(auc_gaps):.4f} and at most {max(memory_shares):.0%} "
            "of one PyTorch process's memory",
            in_readme=ours == TWO_WORKERS,
        )

    return [
        headline(TWO_WORKERS, [TORCH, TORCH_DDP], "PyTorch, the faster of DDP and 2 threads"),
        headline(ONE_WORKER, [TORCH], "one PyTorch process; both use 2 threads"),
    ]


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {
                f"MLP {hidden}": name,
                "examples/s": format_median(samples[SPEED]),
                "range": format_range(samples[SPEED]),
                "AUC": f"{medians(case, 'auc')[name]:.4f}",
                "peak MiB": format_median(samples["peak_mib"]),
            }
            for name, samples in case.items()
        ]
        for hidden, case in figures.items()
    ]


COMPARISON = Comparison(
    name="train",
    title="DeepFM",
    rounds=5,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=lambda: [python_package("torch", "PyTorch")],
)
