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
    Missing,
    Reading,
    Setting,
    Table,
    medians,
    reading,
    take_turns,
)

ENVIRONMENT = harness.ROOT / ".venv" / "paddle"
PADDLE: harness.Command = [ENVIRONMENT / "bin" / "python", harness.PEERS / "rows_paddle.py"]
CONFIG = {
    "mode": "async",
    "trainers": 1,
    "optimizer": {"type": "sgd", "lr": 0.125},
    "variables": [{"name": "emb", "shape": [1_000_000, 16], "init": 0.25, "gradient": "rows"}],
}
CASE, THEIRS = "one trainer", "Paddle's own server"
FIELDS = {"server_ms": "the server's CPU time", "step_ms": "the trainer's step"}


def peers() -> list[str]:
    for found in ENVIRONMENT.glob("lib/python3*/site-packages/paddlepaddle-*.dist-info"):
        return [f"PaddlePaddle {found.stem.removeprefix('paddlepaddle-')}"]
    raise Missing("PaddlePaddle is not installed in `.venv/paddle`")


def train_against(server: harness.Command) -> Reading:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with subprocess.Popen([*server, address], stdout=sys.stderr) as process:
        try:
            return reading([*PADDLE, "trainer", address, str(process.pid)], *FIELDS)()
        finally:
            process.kill()


def measure(setting: Setting) -> Figures:
    config = harness.SCRATCH / "paddle.json"
    config.write_text(json.dumps(CONFIG))
    servers: dict[str, harness.Command] = {
        THEIRS: [*PADDLE, "pserver"],
        "rowferry": [setting.rowferry, "serve", "--paddle", config, "--listen"],
    }
    setups = {name: partial(train_against, server) for name, server in servers.items()}
    return {CASE: take_turns(setups, setting.rounds)}


def headlines(figures: Figures) -> list[Headline]:
    lines = []
    for field, label in FIELDS.items():
        times = medians(figures[CASE], field)
        lines.append(
            Headline(f"Serving PaddlePaddle: {label}", THEIRS, [times[THEIRS] / times["rowferry"]])
        )
    return lines


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {"ms a step": label}
            | {name: f"{time:.2f}" for name, time in medians(figures[CASE], field).items()}
            for field, label in FIELDS.items()
        ]
    ]


COMPARISON = Comparison(
    name="paddle_server",
    title="Serving PaddlePaddle",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
