"""Simulated hosts: network namespaces, each with a virtual link to an isolated router."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import harness
import psutil

FOLDER = Path("/run")
"""Private and empty after `isolate`."""
ENTER = FOLDER / "enter"
"""Replaces ssh: `enter HOST WORDS…` runs a shell command on that host."""
ENTER_SCRIPT = """#!/bin/sh
host=$1
shift
exec nsenter --net="/run/netns/$host" unshare --uts sh -ec 'hostname "$0"; eval "$1"' "$host" "$*"
"""
SUBNET = "10.213.0"
ROUTER = f"{SUBNET}.254"
ISOLATED = "ROWFERRY_BENCH_IS_ISOLATED"
ESTABLISHED = "01"


def isolate() -> None:
    """Starts this program again in namespaces of its own, unless it is in them.

    However it ends, the kernel then removes every process, host and mount that it made.
    """
    if os.getenv(ISOLATED) and os.getpid() == 1:
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", FOLDER], check=True)
        return
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if missing := [tool for tool in ["unshare", "nsenter", "ip"] if not shutil.which(tool)]:
        raise harness.Failed(f"{missing[0]} is not on the PATH; install util-linux and iproute2")
    if subprocess.call([*unshare, "true"]) != 0:
        raise harness.Failed("this user may not make namespaces; allow that, or run as root")
    os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], {**os.environ, ISOLATED: "1"})


def create(hosts: Sequence[str]) -> dict[str, str]:
    """Makes the hosts, with this process on their router, and returns their addresses."""
    addresses = {host: f"{SUBNET}.{number}" for number, host in enumerate(hosts, 1)}
    # A bridge would add every host's broadcasts to the others' counters, and IPv6 its own packets.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    for host, address in addresses.items():
        ip(
            f"netns add {host}",
            f"link add {host} type veth peer name eth0 netns {host}",
            f"link set {host} addrgenmode none",
            f"link set {host} up",
            f"address add {ROUTER} peer {address} dev {host}",
        )
        ip(
            "link set lo up",
            "link set eth0 addrgenmode none",
            "link set eth0 up",
            f"address add {address}/24 dev eth0 noprefixroute",
            f"route add {SUBNET}.0/24 via {ROUTER} dev eth0 onlink",
            inside=["nsenter", f"--net=/run/netns/{host}"],
        )
    names = {"localhost": "127.0.0.1"} | addresses
    (FOLDER / "hosts").write_text("".join(f"{at} {name}\n" for name, at in names.items()))
    subprocess.run(["mount", "--bind", FOLDER / "hosts", "/etc/hosts"], check=True)
    ENTER.write_text(ENTER_SCRIPT)
    ENTER.chmod(0o755)
    return addresses


def ip(*commands: str, inside: Sequence[str] = ()) -> None:
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def on(host: str, command: harness.Command) -> harness.Command:
    """The same command on a host. It keeps the id of the process that is started."""
    return [ENTER, host, "exec", shlex.join(map(str, command))]


def traffic(hosts: Sequence[str]) -> list[int]:
    """The bytes that each host has sent and received so far, with the headers of its packets."""
    interfaces = psutil.net_io_counters(pernic=True, nowrap=False)
    return [interfaces[host].bytes_sent + interfaces[host].bytes_recv for host in hosts]


def connections(pid: int) -> int:
    """The TCP connections between the host of a process and other hosts."""
    sockets = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    return sum(
        state == ESTABLISHED and own.split(":")[0] != other.split(":")[0]
        for _, own, other, state, *_ in sockets
    )
