"""Running scripts as the ranks of a job."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import uuid
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PYTHON = sys.executable
# Starts in an instant, where PYTHON takes seconds to import torch. Its script runs in a process
# that is no child of the caller, so the test of how each launcher ends its ranks takes PYTHON.
FORKED_PYTHON = Path(tempfile.gettempdir(), f"rowferry-tests-{uuid.uuid4().hex[:8]}", "python")
# Keeps MPI's and Gloo's own traffic on loopback, and lets MPI run as root on few cores and end a
# failed job at once.
ENVIRONMENT = {
    **os.environ,
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "ROWFERRY_IFNAME": "lo",
    "ROWFERRY_MPIRUN": "mpirun.openmpi",
    "ROWFERRY_TIMEOUT": "120",
}
# With collections, importing torch and exiting take seconds longer.
IMPORTS = """\
import gc
gc.disable()
import torch
import rowferry.torch as rf
gc.freeze()
gc.enable()
"""


@contextlib.contextmanager
def fork_server():
    """FORKED_PYTHON works within this. Its first commands wait while the server imports torch."""
    with contextlib.ExitStack() as stack:
        FORKED_PYTHON.parent.mkdir(mode=0o700)
        stack.callback(shutil.rmtree, FORKED_PYTHON.parent)
        client = shlex.join([PYTHON, "-IS", str(HERE / "forked_python.py"), str(FORKED_PYTHON)])
        FORKED_PYTHON.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        FORKED_PYTHON.chmod(0o700)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{FORKED_PYTHON}.socket")
            listener.listen()
            server = subprocess.Popen(
                [PYTHON, HERE / "fork_server.py", str(listener.fileno())],
                env=ENVIRONMENT,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        stack.enter_context(server)
        stack.callback(server.kill)
        yield


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rowferry_run(ranks, *flags, python=FORKED_PYTHON):
    return [PYTHON, "-m", "rowferry", "run", "-n", str(ranks), *flags, "--", python]


def mpirun(ranks, python=FORKED_PYTHON):
    return ["mpirun.openmpi", "-n", str(ranks), "--bind-to", "none", python]


def torchrun(ranks, *flags, port=None, python=FORKED_PYTHON):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [python, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *place, *flags]


def with_rowferry(python, folder):
    """A command for the Python of another environment, which borrows this one's rowferry."""
    [package] = importlib.util.find_spec("rowferry").submodule_search_locations
    folder.joinpath("rowferry").symlink_to(package)
    return ["env", f"PYTHONPATH={folder}", python]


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
    path.write_text(IMPORTS + textwrap.dedent(text))
    return path
