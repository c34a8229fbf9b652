"""Trains logistic regression from text with Vowpal Wabbit and with rowferry."""

import harness
from comparison import (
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
)
from rounding import format_median, format_range

from .train import BATCH, ONE_WORKER, SPEED, TWO_WORKERS, plain_training, synthetic_log

CASE = "lr"
VW = "Vowpal Wabbit"


def measure(settings: Settings) -> Figures:
    log = synthetic_log(settings)
    ours: harness.Command = [*plain_training(settings), "--model", "lr"]
    commands: dict[str, harness.Command] = {
        VW: [*peer_script("lr_vw.py"), log],
        ONE_WORKER: [*ours, "--batch", str(BATCH), "--threads", "2"],
        TWO_WORKERS: [*ours, "--batch", str(BATCH), "-n", "2"],
    }
    setups = {name: command_setup(command, SPEED, "auc") for name, command in commands.items()}
    return {CASE: run_interleaved(setups, settings.rounds)}


def headlines(figures: Figures) -> list[Headline]:
    speeds = medians(figures[CASE], SPEED)
    auc = medians(figures[CASE], "auc")
    return [
        Headline(
            f"Logistic regression from text at batch {BATCH}, 2 workers",
            VW,
            [speeds[TWO_WORKERS] / speeds[VW]],
            f"with AUC within {abs(auc[TWO_WORKERS] - auc[VW]):.4f}",
            in_readme=True,
        )
    ]


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {
                "set-up": name,
                "examples/s": format_median(samples[SPEED]),
                "range": format_range(samples[SPEED]),
                "AUC": f"{medians(figures[CASE], 'auc')[name]:.4f}",
            }
            for name, samples in figures[CASE].items()
        ]
    ]


COMPARISON = Comparison(
    name="logistic",
    title="logistic regression",
    rounds=5,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=lambda: [python_package("vowpalwabbit", VW)],
)
