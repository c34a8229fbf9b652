"""Behaves like `python`, but has `fork_server.py` run the command, with torch already imported."""

import marshal
import os
import signal
import socket
import sys


def open_files():
    # The listing includes the file through which it was read.
    names = os.listdir("/proc/self/fd")
    return [int(name) for name in names if os.path.lexists(f"/proc/self/fd/{name}")]


def main(executable, *arguments):
    request = {
        "executable": executable,
        "arguments": arguments,
        "variables": dict(os.environ),
        "folder": os.getcwd(),
        "files": open_files(),
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(f"{executable}.socket")
    socket.send_fds(server, [marshal.dumps(request)], request["files"])
    forwarded = [signal.SIGINT, signal.SIGTERM]
    for number in forwarded:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    status = marshal.loads(server.recv(64))
    if status < 0:
        for number in forwarded:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
