"""Times two ranking models on two ranks, with TorchRec and with rowferry."""

import importlib.util
import subprocess
from pathlib import Path

import harness
from comparison import (
    Case,
    Comparison,
    Figures,
    Headline,
    Settings,
    Table,
    Unavailable,
    command_setup,
    medians,
    run_interleaved,
    torchrun,
)
from rounding import format_median

from comparisons.pytorch import ROWS

# FBGEMM loads only on the torch that it was built for, so both sides run in its environment.
PYTHON = harness.ROOT / ".venv" / "torchrec" / "bin" / "python"
VERSIONS = "from importlib.metadata import version; print(version('torchrec'), version('torch'))"
DLRM = "DLRM"
POOLED = "Pooled tables"
THEIRS = {"TorchRec": [], "TorchRec, pipelined": ["--pipeline"]}
UNCHANGED = "loop unchanged"
COLLECTION = "collection and job.batches"
OURS = {UNCHANGED: ["unchanged"], "job.prefetch": ["prefetch"], COLLECTION: ["collection"]}
BUILT_OTHERWISE = {
    f"{UNCHANGED}, tables built in memory": ["unchanged", "--in-memory"],
    f"{COLLECTION}, rows left to their initialiser": ["collection", "--lazy"],
}
# Each case's model, its timed steps, and rowferry's set-ups.
CASES = {
    DLRM: ("dlrm", 100, OURS | BUILT_OTHERWISE),
    POOLED: ("pooled", 20, OURS),
}
FLOOR = "no tables and no communication"


def peers() -> list[str]:
    if not PYTHON.exists():
        raise Unavailable("TorchRec is not installed; `scripts/install-test-tools slow` does that")
    torchrec, torch = subprocess.check_output([PYTHON, "-c", VERSIONS], text=True).split()
    return [f"TorchRec {torchrec}", f"PyTorch {torch}"]


def lend_package() -> Path:
    """A folder for PYTHONPATH that has this environment's rowferry, and not its torch."""
    spec = importlib.util.find_spec("rowferry")
    assert spec and spec.origin
    link = harness.SCRATCH / "package" / "rowferry"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(Path(spec.origin).parent)
    return link.parent


def measure_case(settings: Settings, model: str, steps: int, ours: dict[str, list[str]]) -> Case:
    flags = [model, f"--rows={settings.size(ROWS)}", f"--steps={settings.size(steps)}"]
    environment = ["env", f"PYTHONPATH={lend_package()}"]
    setups = {}
    for side, ways in [("torchrec", THEIRS), ("rowferry", ours | {FLOOR: ["floor"]})]:
        script = torchrun(2, harness.PEERS / f"ranking_{side}.py", PYTHON)
        for name, way in ways.items():
            command = [*environment, *script, *flags, *way]
            setups[name] = command_setup(command, "step_ms", "loss", "peak_mib")
    return run_interleaved(setups, settings.rounds)


def measure(settings: Settings) -> Figures:
    return {name: measure_case(settings, *case) for name, case in CASES.items()}


def headlines(figures: Figures) -> list[Headline]:
    lines = []
    for name, case in figures.items():
        times = medians(case, "step_ms")
        peaks = medians(case, "peak_mib")
        best = min(THEIRS, key=times.__getitem__)
        lines += [
            Headline(
                f"{name} in PyTorch: {way}",
                "TorchRec, pipelined if that is faster",
                [times[best] / times[way]],
                f"with {peaks[way] / peaks[best]:.0%} of its peak memory",
                in_readme=name == DLRM or way == COLLECTION,
            )
            for way in OURS
        ]
    return lines


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {
                name: way,
                "step, ms": format_median(samples["step_ms"]),
                "final loss": "" if way == FLOOR else f"{medians(case, 'loss')[way]:.4f}",
                "peak memory, MiB": format_median(samples["peak_mib"]),
            }
            for way, samples in case.items()
        ]
        for name, case in figures.items()
    ]


COMPARISON = Comparison(
    name="torchrec",
    title="TorchRec",
    rounds=3,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
    needs_package=True,
)
