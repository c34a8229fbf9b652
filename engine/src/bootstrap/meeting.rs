//! What a process sets up once it has seen every other's card.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rowferry_collective::{
    Backend, Communicator, Mailbox, Mpi, MpiBackend, NcclLibrary, NcclSeat, SharedMemory,
    WaitPolicy, WithNccl,
};
use rowferry_pserver::proto::Caller;
use rowferry_pserver::{Access, Address, Client, Server, Settings, Shard, Storage, Threads};
use serde::{Deserialize, Serialize};

use super::launcher::Placement;
use super::mpi::MpiState;
use super::{Card, Ticket, network};
use crate::control::Member;
use crate::core::{Identity, start_threads};
use crate::fallback::Fallback;
use crate::plan::Route;
use crate::{Collective, Error, Plan, Result, Servers};

/// Where the others reach a process.
#[derive(Serialize, Deserialize)]
struct Doors {
    shard: Option<String>,
    /// From rank 0, if the plan has NCCL.
    nccl: Option<Vec<u8>>,
}

/// A process that has met the others.
pub(super) struct Meeting<'a> {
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
    /// MPI, if it carried only the bootstrap. It must still be ended with the job.
    pub idle_mpi: Option<Mpi>,
    pub client: Client,
    pub pool: Threads,
}

impl Meeting<'_> {
    /// Joins the hub, shares `card`, and runs `then`. Its failure ends the job.
    pub(super) fn hold<T>(
        ticket: &Ticket,
        card: &Card,
        timeout: Duration,
        then: impl FnOnce(Meeting<'_>) -> Result<T>,
    ) -> Result<(Member, T)> {
        let member = Member::join(ticket, &card.host, timeout)?;
        let outcome = member
            .allgather(card)
            .and_then(|cards| Meeting { ticket, member: &member, timeout, cards }.try_mailboxes())
            .and_then(then)
            .inspect_err(|error| member.fail(&error.to_string()))?;
        Ok((member, outcome))
    }

    /// Adds to the cards who cannot open a neighbour's mailbox. The system may forbid that even
    /// where a process can open its own.
    fn try_mailboxes(mut self) -> Result<Self> {
        let refusal = self.own().mailbox.and_then(|_| {
            let mut mailboxes = self.neighbours().filter_map(|rank| self.cards[rank].mailbox);
            mailboxes.find_map(|address| Mailbox::try_to_open(address).err())
        });
        let refusals = self.member.allgather(&refusal.map(|why| why.to_string()))?;
        for (card, refusal) in self.cards.iter_mut().zip(refusals) {
            card.no_shared_memory = card.no_shared_memory.take().or(refusal);
        }
        Ok(self)
    }

    fn own(&self) -> &Card {
        &self.cards[self.ticket.member]
    }

    fn workers(&self) -> &[Card] {
        &self.cards[..self.ticket.workers]
    }

    /// The ranks that can share memory with this one, itself included.
    fn neighbours(&self) -> impl Iterator<Item = usize> {
        (0..self.ticket.workers)
            .filter(|&rank| self.cards[rank].memory_domain() == self.own().memory_domain())
    }

    /// This worker, as the shards know it.
    fn seat(&self) -> (Caller, usize, usize) {
        let job = Caller { job: self.cards[0].run, incarnation: self.cards[0].restarts };
        (job, self.ticket.member, self.ticket.workers)
    }

    fn listen(&self, shard: Arc<Shard>, pool: &Threads) -> Result<String> {
        let own = self.own();
        let shares_loopback =
            |card: &Card| card.machine == own.machine && card.network == own.network;
        let interface: IpAddr = match self.cards.iter().all(shares_loopback) {
            true => Ipv4Addr::LOCALHOST.into(),
            false => network::shard_address(self.member.own_address()?)?,
        };
        let access = Access { token: Some(self.ticket.token.clone()), ..Access::default() };
        let server = TcpListener::bind((interface, 0))
            .and_then(|listener| Server::start(shard, listener, access, pool.handle()));
        Ok(server.map_err(Error::cannot(format!("listen on {interface}")))?.address().to_string())
    }

    pub(super) fn start_timeline(&self, file: Option<&Path>) -> Result<()> {
        let Some(file) = file else { return Ok(()) };
        let Ticket { member, workers, .. } = *self.ticket;
        let name = match member.checked_sub(workers) {
            None => format!("rank {member} on {}", self.own().host),
            Some(server) => format!("server {server} on {}", self.own().host),
        };
        // Viewers keep process 0 for the system.
        let process = rowferry_timeline::Process { number: member as u32 + 1, name };
        rowferry_timeline::start(file, Some(self.cards[0].run), process)
            .map_err(|error| Error::invalid(error.to_string()))
    }

    /// Serves one shard until the job ends.
    pub(super) fn serve(self) -> Result<()> {
        // Workers idle while a server works, so it competes only with the other servers.
        let pool = start_threads(self.own().thread_budget(&self.cards[self.ticket.workers..]))?;
        let shard =
            Some(self.listen(Shard::new(None, Storage::Anywhere, pool.executor().clone()), &pool)?);
        self.member.allgather(&Doors { shard, nccl: None })?;
        self.member.outlast_ranks()
    }

    pub(super) fn equip_worker(
        self,
        mailbox: Option<Mailbox>,
        mpi: MpiState,
        placement: Option<&Placement>,
        running: Option<&Servers>,
    ) -> Result<Equipment> {
        let Ticket { member: rank, workers: size, .. } = *self.ticket;
        let plan = Plan::decide(self.workers(), self.cards.len() - size)?;
        let threads = self.own().thread_budget(self.workers());
        let local_rank =
            self.cards[..rank].iter().filter(|card| card.machine == self.own().machine).count();
        let is_needed = matches!(plan.route(), Route::Mpi | Route::TwoLevel)
            || matches!(mpi, MpiState::Running(..));
        let mpi =
            placement.filter(|_| is_needed).map(|placement| mpi.start(placement, self.timeout));
        let mut mpi = mpi.transpose()?.map(|(_, mpi)| mpi);

        let pool = start_threads(threads)?;
        let shard = (plan.servers() == 0)
            .then(|| Shard::new(None, Storage::Anywhere, pool.executor().clone()));
        let served = shard.clone().filter(|_| size > 1).map(|shard| self.listen(shard, &pool));
        let nccl = (rank == 0 && plan.uses_nccl()).then(|| NcclLibrary::get()?.unique_id());
        let nccl = nccl.transpose().map_err(Error::from_cuda)?.map(Vec::from);
        let doors = Doors { nccl, shard: served.transpose()? };
        let doors = self.member.allgather(&doors)?;
        let client = match running {
            Some(servers) => servers.client(Some(self.seat()), self.timeout, &pool)?,
            None => self.connect(shard, &doors, &pool)?,
        };

        let cancellation = self.member.alarm().clone();
        let may_spin = self.own().sharers(self.workers()) <= self.own().cores;
        let wait_policy =
            WaitPolicy { timeout: self.timeout, may_spin, cancellation: cancellation.clone() };
        let mailboxes: Vec<_> =
            self.neighbours().filter_map(|rank| self.cards[rank].mailbox).collect();
        let place = self.neighbours().filter(|&neighbour| neighbour < rank).count();
        let host =
            mailbox.filter(|_| matches!(plan.route(), Route::SharedMemory | Route::TwoLevel));
        let host = host.map(|own| SharedMemory::open(own, place, &mailboxes, wait_policy.clone()));
        let host = host.transpose().map_err(Error::from_collective)?;
        let carrier = mpi.take_if(|_| matches!(plan.route(), Route::Mpi | Route::TwoLevel));
        let id = doors[0].nccl.as_deref().and_then(|id| id.try_into().ok());
        let seat = id.zip(plan.gpu_of(rank)).map(|(id, gpu)| NcclSeat {
            id,
            rank,
            size,
            gpu,
            wait_policy: wait_policy.clone(),
            fail: self.member.failer(),
        });
        let mut backend: Box<dyn Backend> = match (carrier, host) {
            (Some(mpi), host) => {
                Box::new(MpiBackend::new(mpi, host, wait_policy).map_err(Error::from_collective)?)
            }
            (None, Some(host)) => Box::new(host),
            (None, None) => Box::new(Fallback::new(&client, rank, size, wait_policy)),
        };
        if let Some(seat) = seat {
            backend = Box::new(WithNccl::new(backend, seat, self.own().wanted == Collective::Nccl));
        }
        let communicator =
            Communicator::new(backend, rank, size, cancellation).map_err(Error::from_collective)?;
        let identity = Identity {
            rank,
            size,
            local_rank,
            threads,
            gpu: plan.gpu_of(rank),
            run: self.cards[0].run,
        };
        Ok(Equipment { identity, plan, communicator, idle_mpi: mpi, client, pool })
    }

    fn connect(&self, own: Option<Arc<Shard>>, doors: &[Doors], pool: &Threads) -> Result<Client> {
        let address = |(member, doors): (usize, &Doors)| match &own {
            Some(shard) if member == self.ticket.member => Some(Address::Local(shard.clone())),
            _ => doors.shard.clone().map(Address::Remote),
        };
        let addresses = doors.iter().enumerate().filter_map(address).collect();
        let mut settings = Settings::new(Some(self.seat()), &self.ticket.token, self.timeout);
        // These shards end with the job, so it cannot vanish from them.
        settings.lease = Some(Duration::MAX);
        Client::new(addresses, settings, pool.handle()).map_err(Error::from_client)
    }
}
