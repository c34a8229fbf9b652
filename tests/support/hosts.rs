//! Two simulated hosts, each with its own network, address, host name and `/dev/shm`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{MPICH, OPEN_MPI, command, run, skip_unavailable};

/// Replaces ssh: `enter HOST WORDS…` runs a shell command on that host.
const ENTER: &str = r#"#!/bin/sh
here=$(dirname "$0") host=$1
shift
exec ip netns exec "$(basename "$here")-$host" unshare --uts sh -ec '
  hostname "$0"; mount -t tmpfs tmpfs /dev/shm; mount --bind "$1/hosts" /etc/hosts; exec sh -c "$2"
' "$host" "$here" "$*"
"#;

/// The namespaces are joined by one cable, and by nothing to the outside.
pub struct Hosts {
    folder: TempDir,
}

impl Hosts {
    const NAMES: [&str; 2] = ["north", "south"];
    const ADDRESSES: [&str; 2] = ["10.213.0.1", "10.213.0.2"];

    /// Skips the test unless this user may make network namespaces.
    pub fn create() -> Option<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let prefix = format!("rowferry{}x{}", std::process::id(), MADE.fetch_add(1, Relaxed));
        let folder =
            tempfile::Builder::new().prefix(&prefix).tempdir_in(env!("CARGO_TARGET_TMPDIR"));
        let hosts = Self { folder: folder.unwrap() };
        let [north, south] = Self::NAMES.map(|name| hosts.namespace(name));
        if run(&mut command(&format!("ip netns add {north}"))).code != Some(0) {
            skip_unavailable("making network namespaces needs root");
            return None;
        }
        let ip = |words: String| run(&mut command(&format!("ip {words}"))).succeeded();
        ip(format!("netns add {south}"));
        ip(format!("-n {north} link add eth0 type veth peer name eth0 netns {south}"));
        let mut names = "127.0.0.1 localhost\n".to_owned();
        for (name, address) in Self::NAMES.into_iter().zip(Self::ADDRESSES) {
            let namespace = hosts.namespace(name);
            ip(format!("-n {namespace} address add {address}/24 dev eth0"));
            ip(format!("-n {namespace} link set eth0 up"));
            ip(format!("-n {namespace} link set lo up"));
            names += &format!("{address} {name}\n");
        }
        fs::write(hosts.folder.path().join("hosts"), names).unwrap();
        // Written by a child, because a file that this process holds open cannot be executed.
        run(command("sh -c").args(["printf %s \"$0\" > \"$1\"", ENTER]).arg(hosts.enter()))
            .succeeded();
        fs::set_permissions(hosts.enter(), fs::Permissions::from_mode(0o755)).unwrap();
        Some(hosts)
    }

    fn namespace(&self, host: &str) -> String {
        format!("{}-{host}", self.folder.path().file_name().unwrap().display())
    }

    fn enter(&self) -> PathBuf {
        self.folder.path().join("enter")
    }

    pub fn on(&self, host: usize, words: &str) -> Command {
        let mut command = Command::new(self.enter());
        command.arg(Self::NAMES[host]).args(words.split_whitespace()).env("UCX_TLS", "self,sm,tcp");
        command
    }

    /// From now on, whatever one host sends to the other is lost without an answer.
    pub fn cut_cable(&self) {
        let south = self.namespace(Self::NAMES[1]);
        run(&mut command(&format!("ip -n {south} address flush dev eth0"))).succeeded();
    }

    pub fn mend_cable(&self) {
        let (south, address) = (self.namespace(Self::NAMES[1]), Self::ADDRESSES[1]);
        run(&mut command(&format!("ip -n {south} address add {address}/24 dev eth0"))).succeeded();
    }

    /// Open MPI's `mpirun`, dealing `ranks` to the hosts in turn.
    pub fn open_mpi(&self, ranks: usize) -> Command {
        self.on(0, &format!(
            "{OPEN_MPI} --allow-run-as-root --mca plm_rsh_agent {} --mca pml ob1 --mca btl self,vader,tcp \
             --mca mpi_yield_when_idle 1 --host north:3,south:3 --map-by node --bind-to none -n {ranks}",
            self.enter().display()
        ))
    }

    /// MPICH's `mpiexec`, likewise.
    pub fn mpich(&self, ranks: usize) -> Command {
        let agent = self.enter();
        self.on(
            0,
            &format!(
                "{MPICH} -launcher rsh -launcher-exec {} -hosts north,south -n {ranks}",
                agent.display()
            ),
        )
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in Self::NAMES {
            // After a cut, the launcher cannot reach what it started on the other host.
            let left = run(&mut command(&format!("ip netns pids {}", self.namespace(name)))).stdout;
            for pid in left.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
                let _ = kill_process(pid, Signal::KILL);
            }
            run(&mut command(&format!("ip netns delete {}", self.namespace(name))));
        }
    }
}
