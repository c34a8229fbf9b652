//! The launcher's part in a job with replicas: it replaces servers, and lets the ranks save.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGKILL, SIGUSR1};

use super::attempt::{Attempt, Failure, interrupted};
use super::launch::Role;
use super::processes::POLL_INTERVAL;
use super::signals::Signals;
use crate::control::Heartbeat;
use crate::error::{Error, Result};
use crate::variables;

/// A rank that is lost may only be on its way out, with a status of its own.
const EXIT_PATIENCE: Duration = Duration::from_millis(500);

/// A server's place. The socket outlives each process, so the job's addresses never change.
pub(super) struct Replaceable {
    listener: TcpListener,
    address: String,
    /// The number of the process that has it now.
    process: usize,
}

impl Replaceable {
    pub(super) fn listen(servers: usize) -> Result<Vec<Self>> {
        let listen = |_| {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            rowferry_pserver::limits::lengthen_backlog(&listener)?;
            Ok(Self { address: listener.local_addr()?.to_string(), listener, process: usize::MAX })
        };
        let all: std::io::Result<_> = (0..servers).map(listen).collect();
        all.map_err(Error::cannot("listen on loopback"))
    }
}

impl Attempt<'_> {
    pub(super) fn pass_servers(&self, command: &mut Command, role: Role) -> Result<()> {
        let addresses: Vec<&str> = self.replaceable.iter().map(|it| &*it.address).collect();
        if !addresses.is_empty() {
            command.env(variables::OWN_SERVERS, addresses.join(","));
        }
        if let Role::Replaceable(server) = role {
            let socket = self.replaceable[server].listener.try_clone();
            command.stdin(OwnedFd::from(socket.map_err(Error::cannot("start a server"))?));
            command.env_remove(variables::CONNECT);
        }
        Ok(())
    }

    pub(super) fn start_server(&mut self, server: usize) -> Result<()> {
        self.spawn(&self.launch.rowferry_with(&["shard"]), Role::Replaceable(server))?;
        self.replaceable[server].process = self.roles.len() - 1;
        Ok(())
    }

    /// Kills the servers that are frozen, and replaces those that were killed.
    pub(super) fn tend_servers(&mut self) {
        for server in self.coordinator.expendable_servers() {
            if let Some(frozen) = self.replaceable.get(server) {
                self.processes.signal_with_descendants(frozen.process, SIGKILL);
            }
        }
        for server in 0..self.replaceable.len() {
            let Some(status) = self.processes.status(self.replaceable[server].process) else {
                continue;
            };
            // Another would most likely fail in the same way.
            if status.code().is_some() {
                return self.coordinator.fail(format!("server {server} failed ({status})"));
            }
            self.coordinator.lose_server(server, status.to_string());
            if let Err(error) = self.start_server(server) {
                return self.coordinator.fail(error.to_string());
            }
        }
    }

    pub(super) fn end_servers(&self) {
        for server in &self.replaceable {
            self.processes.signal_with_descendants(server.process, SIGUSR1);
        }
    }

    /// After a failure, gives the ranks the time to notice it and to save, unless a signal comes.
    pub(super) fn await_rescue(
        &mut self,
        failed: Option<Role>,
        signals: &mut Signals,
    ) -> Option<Failure> {
        if !self.launch.has_replicas() || self.launch.size.workers == 1 {
            return None;
        }
        if let Some(role) = failed {
            self.report(role);
        }
        let lost = self.coordinator.status().cause?.lost.map(Role::Participant);
        let mut lost = self.roles.iter().position(|&role| Some(role) == lost);
        let to_notice = Heartbeat::from_environment().ok()?.longest_silence();
        let start = Instant::now();
        while !self.have_ranks_ended() {
            let is_rescuing = self.coordinator.status().is_rescuing;
            if start.elapsed() > if is_rescuing { self.launch.timeout() } else { to_notice } {
                break;
            }
            if let Some(signal) = signals.take() {
                return Some(interrupted(signal.number));
            }
            // A frozen rank 0 has the folder's lock.
            if let Some(process) = lost.take_if(|_| start.elapsed() > EXIT_PATIENCE) {
                self.processes.signal_with_descendants(process, SIGKILL);
            }
            std::thread::sleep(POLL_INTERVAL);
            self.processes.reap();
        }
        None
    }
}
