"""Times a real Paddle trainer, and the CPU that its server spends: Paddle's own, and ours."""

import json
import socket
import subprocess
import sys
from functools import partial

import harness
from comparison import (
    Comparison,
    Figures,
    Headline,
    Measurement,
    Settings,
    Table,
    Unavailable,
    command_setup,
    medians,
    run_interleaved,
)
from rounding import format_median

ENVIRONMENT = harness.ROOT / ".venv" / "paddle"
PADDLE: harness.Command = [ENVIRONMENT / "bin" / "python", harness.PEERS / "rows_paddle.py"]
CONFIG = {
    "mode": "async",
    "trainers": 1,
    "optimizer": {"type": "sgd", "lr": 0.125},
    "variables": [{"name": "emb", "shape": [1_000_000, 16], "init": 0.25, "gradient": "rows"}],
}
CASE = "one trainer"
PADDLE_SERVER = "Paddle's own server"
FIELDS = {"server_ms": "the server's CPU time", "step_ms": "the trainer's step"}


def peers() -> list[str]:
    for found in ENVIRONMENT.glob("lib/python3*/site-packages/paddlepaddle-*.dist-info"):
        return [f"PaddlePaddle {found.stem.removeprefix('paddlepaddle-')}"]
    raise Unavailable("PaddlePaddle is not installed in `.venv/paddle`")


def train_against(server: harness.Command) -> Measurement:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with subprocess.Popen([*server, address], stdout=sys.stderr) as process:
        try:
            return command_setup([*PADDLE, "trainer", address, str(process.pid)], *FIELDS)()
        finally:
            process.kill()


def measure(settings: Settings) -> Figures:
    config = harness.SCRATCH / "paddle.json"
    config.write_text(json.dumps(CONFIG))
    servers: dict[str, harness.Command] = {
        PADDLE_SERVER: [*PADDLE, "pserver"],
        "rowferry": [settings.rowferry, "serve", "--paddle", config, "--listen"],
    }
    setups = {name: partial(train_against, server) for name, server in servers.items()}
    return {CASE: run_interleaved(setups, settings.rounds)}


def headlines(figures: Figures) -> list[Headline]:
    lines = []
    for field, label in FIELDS.items():
        times = medians(figures[CASE], field)
        lines.append(
            Headline(
                f"Serving PaddlePaddle: {label}",
                PADDLE_SERVER,
                [times[PADDLE_SERVER] / times["rowferry"]],
            )
        )
    return lines


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {"ms per step": label}
            | {name: format_median(samples[field]) for name, samples in figures[CASE].items()}
            for field, label in FIELDS.items()
        ]
    ]


COMPARISON = Comparison(
    name="paddle_server",
    title="serving PaddlePaddle",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
