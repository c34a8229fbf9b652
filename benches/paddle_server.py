"""Times a real Paddle trainer, and the CPU that its server spends: Paddle's own, and ours.

The servers take turns, and each figure is the median of the rounds.
"""

import argparse
import json
import socket
import subprocess
import sys

import harness

PADDLE: harness.Command = [
    harness.ROOT / ".venv/paddle/bin/python",
    harness.PEERS / "rows_paddle.py",
]
CONFIG = {
    "mode": "async",
    "trainers": 1,
    "optimizer": {"type": "sgd", "lr": 0.125},
    "variables": [{"name": "emb", "shape": [1_000_000, 16], "init": 0.25, "gradient": "rows"}],
}


def train_against(server: harness.Command) -> harness.Run:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with subprocess.Popen([*server, address], stdout=sys.stderr) as process:
        try:
            return harness.run([*PADDLE, "trainer", address, str(process.pid)], watch_memory=False)
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, config = parser.parse_args().rounds, harness.SCRATCH / "paddle.json"
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(json.dumps(CONFIG))
    servers: dict[str, harness.Command] = {
        "Paddle": [*PADDLE, "pserver"],
        "rowferry": [harness.build_rowferry(), "serve", "--paddle", config, "--listen"],
    }
    harness.keep_to_cores(2)
    turns = [
        {name: train_against(server) for name, server in servers.items()} for _ in range(rounds)
    ]
    rows = []
    for label, field in [("server CPU a step", "server_ms"), ("trainer's step", "step_ms")]:
        times = {name: harness.middle([turn[name] for turn in turns], field) for name in servers}
        cells = {name: f"{time:.2f} ms" for name, time in times.items()}
        rows.append({"": label, **cells, "ratio": f"{times['Paddle'] / times['rowferry']:.2f}x"})
    print(f"{harness.hardware()}\n\n{harness.markdown_table(rows)}")


if __name__ == "__main__":
    main()
