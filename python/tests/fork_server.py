"""Imports torch once, and then runs each command of `forked_python.py` in a fork of itself.

Importing torch takes longer than most tests. multiprocessing's own fork server cannot help, since
ranks must be started by a launcher. A fork takes over the client's arguments, variables, folder and
open files, imports rowferry by itself, and ends as an interpreter does.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import threading

PRELOADED = ["torch", "torch._dynamo", "torch.distributed.run"]
MAX_REQUEST_BYTES = 1 << 18
MAX_FILES = 64


def preload():
    # Collections slow the import down, and in a fork they would copy all of torch's pages.
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    # A fork's exit leaves out the slow C++ destructors of the libraries that are loaded by now.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


def accept_in_fork(listener):
    """Returns each connection in a fork of its own. The server ends when its input closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def fork_supervised(connection):
    """Returns in a fork, whose parent passes the client's signals to it and its status back."""
    child = os.fork()
    if child == 0:
        os.setsid()
        connection.close()
        return

    def forward_signals():
        with contextlib.suppress(OSError):
            while number := connection.recv(1):
                os.kill(child, number[0])
            # The client was killed.
            os.killpg(child, signal.SIGKILL)

    threading.Thread(target=forward_signals, daemon=True).start()
    _, status = os.waitpid(child, 0)
    with contextlib.suppress(BrokenPipeError):
        connection.send(marshal.dumps(os.waitstatus_to_exitcode(status)))
    os._exit(0)


def take_over(request, files):
    # Moved out of the way first, since one may have arrived under the number of another.
    copies = [fcntl.fcntl(file, fcntl.F_DUPFD, max(request["files"]) + 1) for file in files]
    for file in files:
        os.close(file)
    for copy, number in zip(copies, request["files"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.executable = request["executable"]
    multiprocessing.set_executable(sys.executable)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # What a new process would have done as it imported torch.
    torch = sys.modules["torch"]
    torch.default_generator.seed()
    if "OMP_NUM_THREADS" in os.environ:
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def interpret(arguments):
    if arguments[0] == "-u" or os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(line_buffering=True)
    match arguments[1:] if arguments[0] == "-u" else arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})  # noqa: S102
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [path, *rest]:
            sys.argv = [path, *rest]
            sys.path[0] = os.path.dirname(os.path.abspath(path))
            runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    preload()
    connection = accept_in_fork(socket.socket(fileno=int(sys.argv[1])))
    message, files, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, MAX_FILES)
    request = marshal.loads(message)
    fork_supervised(connection)
    take_over(request, files)
    interpret(request["arguments"])
