"""Times a step that pulls rows and pushes their gradients, with PyTorch and with rowferry."""

from statistics import median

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
)

ROWS, WIDTHS = 10_000_000, [16, 64]
SERVER, WORKER = "on a server, over TCP", "in the worker"
TORCH = {"PyTorch, 1 thread": 1, "PyTorch, 2 threads": 2}
AT_SCALE = "at scale"


def case_name(place: str, width: int) -> str:
    return f"{place}, width {width}"


def ours(setting: Setting, rows: int, flags: str) -> harness.Command:
    size = f"--rows={setting.size(rows)}"
    return [setting.rowferry, "bench", "rows", "--json", size, *flags.split()]


def against_pytorch(setting: Setting, place: str, width: int) -> Case:
    mode, servers = ("rpc", 1) if place == SERVER else ("local", 0)
    peer = [*peer_script("rows_torch.py"), mode, f"--dim={width}", f"--rows={setting.size(ROWS)}"]
    commands: dict[str, harness.Command] = {
        **{name: [*peer, f"--threads={threads}"] for name, threads in TORCH.items()},
        "rowferry": ours(setting, ROWS, f"--dim {width} --servers {servers}"),
    }
    setups = {name: reading(command, "step_ms") for name, command in commands.items()}
    return take_turns(setups, setting.rounds)


def at_scale(setting: Setting) -> Case:
    commands = {
        "5 million rows": ours(setting, 5_000_000, ""),
        "50 million rows": ours(setting, 50_000_000, ""),
        "10 million rows, with a height": ours(setting, ROWS, "--bounded"),
        "10 million rows, 8 workers": ours(setting, ROWS, "-n 8"),
    }
    fields = ["rows", "dim", "step_ms", "ids_per_s", "created_rows_per_s"]
    fields.append("longest_creating_step_ms")
    setups = {name: reading(command, *fields, memory=True) for name, command in commands.items()}
    return take_turns(setups, setting.rounds)


def measure(setting: Setting) -> Figures:
    return {
        case_name(place, width): against_pytorch(setting, place, width)
        for place in [SERVER, WORKER]
        for width in WIDTHS
    } | {AT_SCALE: at_scale(setting)}


def headlines(figures: Figures) -> list[Headline]:
    def speedup(place: str, width: int) -> float:
        times = medians(figures[case_name(place, width)], "step_ms")
        return min(times[peer] for peer in TORCH) / times["rowferry"]

    return [
        Headline(
            f"A step on rows {place}",
            f"{peer}: the better of 1 and 2 threads",
            [speedup(place, width) for width in WIDTHS],
        )
        for place, peer in [(SERVER, "PyTorch RPC"), (WORKER, "nn.Embedding")]
    ]


def tables(figures: Figures) -> list[Table]:
    steps = [
        {"ms a step, with the table": where}
        | {name: f"{time:.1f}" for name, time in medians(case, "step_ms").items()}
        for where, case in figures.items()
        if where != AT_SCALE
    ]
    scale = []
    for name, samples in figures[AT_SCALE].items():
        # Adagrad keeps one f32 beside each weight.
        payload_mib = samples["rows"][0] * samples["dim"][0] * 8 / 2**20
        overhead = max(samples["largest_peak_mib"]) / payload_mib
        scale.append(
            {
                "width 16, one server": name,
                "step, ms": f"{median(samples['step_ms']):.1f}",
                "million ids/s": f"{median(samples['ids_per_s']) / 1e6:.1f}",
                "million new rows/s": f"{median(samples['created_rows_per_s']) / 1e6:.1f}",
                "longest step while growing, ms": f"{max(samples['longest_creating_step_ms']):.0f}",
                "server's peak over rows and state": f"{overhead:.2f}×",
            }
        )
    return [steps, scale]


COMPARISON = Comparison(
    name="rows",
    title="A step on rows",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=lambda: [python_package("torch", "PyTorch")],
)
