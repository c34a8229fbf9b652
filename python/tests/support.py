"""Running scripts as the ranks of a job."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PYTHON = sys.executable
# Keeps MPI's and Gloo's own traffic on loopback, and lets MPI run as root on few cores.
ENVIRONMENT = {
    **os.environ,
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "GLOO_SOCKET_IFNAME": "lo",
    "ROWFERRY_IFNAME": "lo",
    "ROWFERRY_MPIRUN": "mpirun.openmpi",
    "ROWFERRY_TIMEOUT": "120",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rowferry_run(ranks, *flags):
    return [PYTHON, "-m", "rowferry", "run", "-n", str(ranks), *flags, "--", PYTHON]


def mpirun(ranks):
    return ["mpirun.openmpi", "-n", str(ranks), "--bind-to", "none", PYTHON]


def torchrun(ranks, *flags, port=None):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *place, *flags]


def start(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(map(str, command), env=ENVIRONMENT, text=True, **pipes, **options)


def finish(process, fails=False):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode != 0) == fails, f"status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, fails=False):
    return finish(start(*command), fails)


def script(folder, text):
    path = folder / "script.py"
    path.write_text("import torch\nimport rowferry.torch as rf\n" + textwrap.dedent(text))
    return path
