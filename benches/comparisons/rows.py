"""Times a step that pulls rows and pushes their gradients, with PyTorch and with rowferry."""

import harness
from comparison import (
    Case,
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
from rounding import format_median, significant

ROWS = 10_000_000
WIDTHS = [16, 64]
SERVER = "on a server, over TCP"
WORKER = "in the worker"
TORCH = {"PyTorch, 1 thread": 1, "PyTorch, 2 threads": 2}
AT_SCALE = "at scale"


def case_name(place: str, width: int) -> str:
    return f"{place}, width {width}"


def bench_rows(settings: Settings, rows: int, flags: str) -> harness.Command:
    size = f"--rows={settings.size(rows)}"
    # A server on this host would otherwise be reached through shared memory, and the peer's is not.
    over_tcp = [] if "--servers 0" in flags else ["--collective", "pserver"]
    return [settings.rowferry, "bench", "rows", "--json", size, *over_tcp, *flags.split()]


def against_pytorch(settings: Settings, place: str, width: int) -> Case:
    mode, servers = ("rpc", 1) if place == SERVER else ("local", 0)
    peer = [*peer_script("rows_torch.py"), mode, f"--dim={width}", f"--rows={settings.size(ROWS)}"]
    commands: dict[str, harness.Command] = {
        **{name: [*peer, f"--threads={threads}"] for name, threads in TORCH.items()},
        "rowferry": bench_rows(settings, ROWS, f"--dim {width} --servers {servers}"),
    }
    setups = {name: command_setup(command, "step_ms") for name, command in commands.items()}
    return run_interleaved(setups, settings.rounds)


def at_scale(settings: Settings) -> Case:
    commands = {
        "5 million rows": bench_rows(settings, 5_000_000, ""),
        "50 million rows": bench_rows(settings, 50_000_000, ""),
        "10 million rows, with a height": bench_rows(settings, ROWS, "--bounded"),
        "10 million rows, 8 workers": bench_rows(settings, ROWS, "-n 8"),
    }
    fields = ["rows", "dim", "step_ms", "ids_per_s", "created_rows_per_s"]
    fields.append("longest_creating_step_ms")
    setups = {
        name: command_setup(command, *fields, memory=True) for name, command in commands.items()
    }
    return run_interleaved(setups, settings.rounds)


def measure(settings: Settings) -> Figures:
    return {
        case_name(place, width): against_pytorch(settings, place, width)
        for place in [SERVER, WORKER]
        for width in WIDTHS
    } | {AT_SCALE: at_scale(settings)}


def headlines(figures: Figures) -> list[Headline]:
    def speedup(place: str, width: int) -> float:
        times = medians(figures[case_name(place, width)], "step_ms")
        return min(times[peer] for peer in TORCH) / times["rowferry"]

    return [
        Headline(
            f"Fetching and updating rows {place}",
            f"{peer}, the faster of 1 and 2 threads",
            [speedup(place, width) for width in WIDTHS],
            in_readme=place == SERVER,
        )
        for place, peer in [(SERVER, "PyTorch RPC"), (WORKER, "nn.Embedding")]
    ]


def tables(figures: Figures) -> list[Table]:
    steps = [
        {"ms per step, by where the table is": where}
        | {name: format_median(samples["step_ms"]) for name, samples in case.items()}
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
                "step, ms": format_median(samples["step_ms"]),
                "million ids/s": format_median(samples["ids_per_s"], unit=1e6),
                "million new rows/s": format_median(samples["created_rows_per_s"], unit=1e6),
                "longest step while filling, ms": significant(
                    max(samples["longest_creating_step_ms"])
                ),
                "peak memory / data": f"{overhead:.2f}×",
            }
        )
    return [steps, scale]


COMPARISON = Comparison(
    name="rows",
    title="rows",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=lambda: [python_package("torch", "PyTorch")],
)
