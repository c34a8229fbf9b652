//! One of the dedicated servers that `--servers` starts.

use std::sync::Arc;
use std::time::Duration;

use rowferry_collective::Mailbox;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::credentials::Credentials;
use super::neighbourhood::Neighbourhood;
use super::rendezvous::{Rendezvous, new_shard, start_threads};
use crate::error::{Error, Result};
use crate::host::{HostInfo, MpiState};
use crate::launcher::Placement;
use crate::settings::Settings;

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
