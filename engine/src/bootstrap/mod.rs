//! From separate processes to one job.
//!
//! Each process joins the hub and takes part in two allgathers. The first shares what every
//! process found, from which all derive the same plan. The second shares the addresses of what the
//! plan made them set up.

mod card;
mod hosting;
mod ticket;
pub mod variables;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use card::Card;
pub(crate) use hosting::Hosting;
use rowferry_collective::{Communicator, Mailbox, Patience, SegmentAddress, SharedMemory};
use rowferry_pserver::proto::Caller;
use rowferry_pserver::{Address, Client, Shard};
use serde::{Deserialize, Serialize};
pub(crate) use ticket::{HubSite, Ticket};

use crate::builder::Settings;
use crate::control::Member;
use crate::core::{Core, Identity};
use crate::{Error, JobBuilder, Plan, Result};

/// Where the others reach a process.
#[derive(Default, Serialize, Deserialize)]
struct Doors {
    shard: Option<String>,
    mailbox: Option<SegmentAddress>,
}

/// A process that has met the others.
struct Meeting<'a> {
    ticket: &'a Ticket,
    member: &'a Member,
    timeout: Duration,
    cards: Vec<Card>,
}

/// What a worker has set up.
pub(crate) struct Equipment {
    pub identity: Identity,
    pub plan: Plan,
    pub communicator: Communicator,
    pub client: Client,
    pub hosting: Hosting,
}

/// Joins the hub, shares this process's card, and runs `then`. Its failure ends the job.
fn meet<T>(
    ticket: &Ticket,
    settings: &Settings,
    then: impl FnOnce(Meeting<'_>) -> Result<T>,
) -> Result<(Member, T)> {
    let (card, timeout) = (Card::probe(settings.collective), settings.timeout);
    let member = Member::join(ticket, &card.host, timeout)?;
    let outcome = member
        .allgather(&card)
        .and_then(|cards| then(Meeting { ticket, member: &member, timeout, cards }))
        .inspect_err(|error| member.fail(&error.to_string()))?;
    Ok((member, outcome))
}

/// Joins a job as one of its ranks.
pub(crate) fn join(ticket: Ticket, settings: &Settings) -> Result<Arc<Core>> {
    if ticket.member >= ticket.workers {
        let (rank, size) = (ticket.member, ticket.workers);
        return Err(Error::invalid(format!(
            "this process is rank {rank}, but the job has {size} ranks, numbered from 0"
        )));
    }
    let (member, equipment) = meet(&ticket, settings, |meeting| meeting.equip_worker())?;
    let core = Arc::new(Core::new(member, equipment, ticket.hub));
    core.wait_or_fail(&core.client.join())?;
    Ok(core)
}

/// Runs this process as one of a job's dedicated servers, until the job ends.
pub fn serve_shard() -> Result<()> {
    let (ticket, settings) = (Ticket::from_environment()?, JobBuilder::default().settings()?);
    let serve = |meeting: Meeting<'_>| {
        // Workers idle while a server works, so it competes only with the other servers.
        let threads = meeting.cards[ticket.member].thread_budget(&meeting.cards[ticket.workers..]);
        let hosting = Hosting::start(threads)?;
        let address = hosting.serve(Shard::new(), meeting.member.own_address()?, &ticket.token)?;
        meeting.member.allgather(&Doors { shard: Some(address), mailbox: None })?;
        meeting.member.outlast_ranks()
    };
    meet(&ticket, &settings, serve).map(drop)
}

impl Meeting<'_> {
    fn equip_worker(self) -> Result<Equipment> {
        let Ticket { member: rank, workers: size, ref token, .. } = *self.ticket;
        let (workers, servers) = self.cards.split_at(size);
        let plan = Plan::decide(workers, servers.len())?;
        let own = &workers[rank];
        let threads = own.thread_budget(workers);
        let local_rank = workers[..rank].iter().filter(|card| card.machine == own.machine).count();

        let hosting = Hosting::start(threads)?;
        let mailbox = Mailbox::create().map_err(Error::from_collective)?;
        let shard = servers.is_empty().then(Shard::new);
        let served = shard.clone().filter(|_| size > 1);
        let served = served.map(|shard| hosting.serve(shard, self.member.own_address()?, token));
        let doors = Doors { shard: served.transpose()?, mailbox: Some(mailbox.address()) };
        let doors = self.member.allgather(&doors)?;

        let patience = Patience {
            timeout: self.timeout,
            may_spin: own.sharers(workers) <= own.cores,
            vigil: self.member.alarm().clone(),
        };
        let mailboxes: Vec<_> = doors.iter().filter_map(|doors| doors.mailbox).collect();
        let communicator = SharedMemory::open(mailbox, rank, &mailboxes, patience)
            .and_then(|backend| Communicator::new(Box::new(backend), rank, size))
            .map_err(Error::from_collective)?;
        let client = self.connect(shard, doors, &hosting)?;
        let identity = Identity { rank, size, local_rank, threads };
        Ok(Equipment { identity, plan, communicator, client, hosting })
    }

    fn connect(
        &self,
        own: Option<Arc<Shard>>,
        doors: Vec<Doors>,
        hosting: &Hosting,
    ) -> Result<Client> {
        let Ticket { member: worker, workers, ref token, .. } = *self.ticket;
        let address = |(member, doors): (usize, Doors)| match &own {
            Some(shard) if member == worker => Some(Address::Local(shard.clone())),
            _ => doors.shard.map(Address::Remote),
        };
        let addresses = doors.into_iter().enumerate().filter_map(address).collect();
        let caller = Caller { job: self.cards[0].nonce, incarnation: 0 };
        let (token, timeout) = (token.clone(), self.timeout);
        let settings = rowferry_pserver::Settings { caller, worker, workers, token, timeout };
        Client::new(addresses, settings, hosting.handle()).map_err(Error::from_client)
    }
}
