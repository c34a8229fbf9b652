//! One of the dedicated servers that `--servers` starts.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rowferry_collective::Mailbox;
use rowferry_pserver::{Access, Server};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use super::credentials::Credentials;
use super::neighbourhood::Neighbourhood;
use super::rendezvous::{Rendezvous, new_shard, start_threads};
use crate::collective::Collective;
use crate::error::{Error, Result};
use crate::host::{HostInfo, MpiState};
use crate::launcher::Placement;
use crate::servers::Servers;
use crate::settings::Settings;
use crate::variables::{self, Environment};

/// Runs this process as one of a job's dedicated servers, until the job ends.
pub fn serve_shard() -> Result<()> {
    // The ranks may still want to save when these come, and a server leaves with them.
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())
            .map_err(Error::cannot("watch for signals"))?;
    }
    let settings = Settings::default().with_environment()?;
    let timeout = settings.checked_timeout()?;
    let placement = Placement::detect()?;
    let placement = placement.ok_or_else(|| Error::invalid("only `--servers` starts a shard"))?;
    if let Some(servers) = settings.servers.as_ref().filter(|servers| servers.are_own) {
        return serve_replicas(servers, &placement, settings.timeline.as_deref());
    }
    let (credentials, _) = Credentials::find(&placement, MpiState::find(&[])?, timeout)?;
    let mailbox = Mailbox::create();
    let info = HostInfo::probe(settings.collective.unwrap_or_default()).with_mailbox(&mailbox);
    let timeline = settings.timeline.as_deref();
    let served = Rendezvous::run(&credentials.login, &info, timeout, timeline, serve);
    rowferry_timeline::flush();
    served
}

fn serve(rendezvous: &Rendezvous<'_>) -> Result<()> {
    // Workers idle while a server works, so it competes only with the other servers.
    let servers = &rendezvous.infos[rendezvous.login.workers..];
    let threads = start_threads(rendezvous.own().thread_budget(servers))?;
    let shard = new_shard(&threads);
    let neighbourhood = Neighbourhood::new(rendezvous, rendezvous.login.workers)?;
    let own = rendezvous.open_endpoints(Some(&shard), &neighbourhood, &threads)?;
    let endpoints = rendezvous.participant.allgather(&own)?;
    neighbourhood.serve(&endpoints, Some(shard), None, &threads)?;
    // Only the heartbeats bound this wait.
    rendezvous.participant.await_release(Duration::MAX)
}

/// In a job with replicas, a server is no participant, so that another can take its place. It gets
/// its socket as its input, and ends on SIGUSR1.
fn serve_replicas(servers: &Servers, placement: &Placement, timeline: Option<&Path>) -> Result<()> {
    let mut signals = Signals::new([SIGUSR1]).map_err(Error::cannot("watch for signals"))?;
    let info = HostInfo::probe(Collective::Auto);
    if let Some(file) = timeline {
        let name = format!("server {} on {}", placement.rank - placement.size, info.host);
        let process = rowferry_timeline::Process { number: placement.rank as u32 + 1, name };
        rowferry_timeline::start(file, Environment::REAL.read(variables::RUN)?, process)
            .map_err(|error| Error::invalid(error.to_string()))?;
    }
    let threads = start_threads(info.thread_budget(&vec![info.clone(); servers.addresses.len()]))?;
    let access = Access { token: Some(servers.token.clone()), ..Access::default() };
    let _server = (std::io::stdin().as_fd().try_clone_to_owned())
        .and_then(|socket| {
            Server::start(new_shard(&threads), socket.into(), access, threads.handle())
        })
        .map_err(Error::cannot("listen"))?;
    signals.forever().next();
    rowferry_timeline::flush();
    Ok(())
}
