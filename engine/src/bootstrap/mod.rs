//! From separate processes to one job.
//!
//! Each process joins the hub and takes part in three allgathers. The first shares what every
//! process found, and the second whether it can open its neighbours' memory. From these, all derive
//! the same plan. The third shares the addresses of what the plan made them set up.

mod card;
mod gpus;
mod handout;
mod launcher;
mod meeting;
mod mpi;
mod network;
mod survey;
mod ticket;
pub mod variables;

use std::sync::Arc;

pub(crate) use card::Card;
pub(crate) use gpus::Gpus;
pub use launcher::Launcher;
use launcher::Placement;
pub(crate) use meeting::Equipment;
use meeting::Meeting;
use mpi::MpiState;
pub(crate) use network::shard_address;
use rowferry_collective::Mailbox;
pub use survey::{findings, rehearse};
pub(crate) use ticket::{HubSite, Ticket};
use variables::Environment;

use crate::builder::Settings;
use crate::core::Core;
use crate::{Error, JobBuilder, Result};

/// Joins a job as one of its ranks: that of `ticket`, or else the one that the environment names.
pub(crate) fn join(ticket: Option<Ticket>, settings: &Settings) -> Result<Arc<Core>> {
    let timeout = settings.timeout;
    let placement = if ticket.is_some() { None } else { Placement::read(Environment::REAL)? };
    let (ticket, mpi) = match (ticket, &placement) {
        (None, Some(Placement { launcher, rank, size, .. })) if rank >= size => {
            return Err(Error::invalid(format!(
                "{launcher} made this process rank {rank} of {size}, but ranks count from 0"
            )));
        }
        (None, Some(placement)) => {
            Ticket::find(placement, MpiState::for_launcher(placement)?, timeout)?
        }
        (None, None) => (Ticket::for_threads(1)?.remove(0), MpiState::find(&[])?),
        (Some(ticket), _) => {
            (ticket, MpiState::Absent("no MPI launcher brought its ranks together".to_owned()))
        }
    };
    let mailbox = Mailbox::create();
    let mut card = Card {
        no_shared_memory: mailbox.as_ref().err().map(ToString::to_string),
        mailbox: mailbox.as_ref().ok().map(Mailbox::address),
        no_mpi: mpi.describe().err(),
        gpus: Gpus::probe(settings.is_cpu_only),
        servers: settings.servers.iter().flat_map(|servers| servers.addresses.clone()).collect(),
        ..Card::probe(settings.collective)
    };
    if ticket.member == 0 {
        card.run = getrandom::u64().unwrap_or_default();
    }
    if ticket.member == 0 && ticket.site == HubSite::Launcher {
        card.run = Environment::REAL.read(variables::RUN)?.unwrap_or(card.run);
        card.restarts = Environment::REAL.read(variables::RESTARTS)?.unwrap_or(0);
    }
    let equip = |meeting: Meeting<'_>| {
        meeting.start_timeline(settings.timeline.as_deref())?;
        meeting.equip_worker(mailbox.ok(), mpi, placement.as_ref(), settings.servers.as_ref())
    };
    let (member, equipment) = Meeting::hold(&ticket, &card, timeout, equip)?;
    let core = Arc::new(Core::new(member, equipment, ticket.hub));
    core.wait_or_fail(&core.client.join())?;
    if core.identity.rank == 0 {
        let alarm = core.member.alarm().clone();
        core.client.keep_alive(move || alarm.cause().is_none());
    }
    Ok(core)
}

/// Whether torchrun started the job on several hosts, and nothing else says where rank 0 is.
pub(crate) fn needs_torch_store() -> Result<bool> {
    let is_spread =
        |placement: Placement| placement.launcher == Launcher::Torchrun && !placement.is_one_host;
    Ok(Placement::read(Environment::REAL)?.is_some_and(is_spread)
        && !Environment::REAL.has(variables::RENDEZVOUS))
}

/// Runs this process as one of a job's dedicated servers, until the job ends.
pub fn serve_shard() -> Result<()> {
    // The ranks may still want to save when these come, and a server leaves with them.
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())
            .map_err(Error::cannot("watch for signals"))?;
    }
    let settings = JobBuilder::default().settings()?;
    let placement = Placement::read(Environment::REAL)?;
    let placement = placement.ok_or_else(|| Error::invalid("only `--servers` starts a shard"))?;
    let (ticket, _) = Ticket::find(&placement, MpiState::find(&[])?, settings.timeout)?;
    let card = Card::probe(settings.collective);
    let served = Meeting::hold(&ticket, &card, settings.timeout, |meeting| {
        meeting.start_timeline(settings.timeline.as_deref())?;
        meeting.serve()
    });
    rowferry_timeline::flush();
    served.map(drop)
}
