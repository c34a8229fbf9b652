//! A rank's connections: to the coordinator, to the other ranks, and to the shards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rowferry_collective::{
    Backend, Communicator, Host, Mailbox, Mpi, MpiBackend, NcclConfig, NcclLibrary, SharedMemory,
    WaitPolicy, WithNccl,
};
use rowferry_pserver::proto::Caller;
use rowferry_pserver::{Address, Client, Threads};

use super::credentials::Credentials;
use super::fallback::Fallback;
use super::neighbourhood::Neighbourhood;
use super::rendezvous::{Endpoints, Rendezvous, new_shard, start_threads};
use crate::collective::Collective;
use crate::control::{Coordinator, Login, Progress};
use crate::error::{Error, Result};
use crate::host::{Gpus, HostInfo, MpiState};
use crate::launcher::Placement;
use crate::monitor::Monitor;
use crate::plan::{Plan, Route, neighbourhoods};
use crate::settings::Settings;
use crate::variables::{self, Environment};

const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);

/// A rank that has joined its job. The fields are dropped in this order.
pub struct Worker {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub gpu: Option<usize>,
    /// The same on all ranks, and in all restarts of the job.
    pub run: u64,
    pub restarts: u64,
    pub plan: Mutex<Plan>,
    pub communicator: Communicator,
    pub client: Client,
    pub monitor: Monitor,
    /// MPI, if it carried only the bootstrap. It must still be ended with the job.
    idle_mpi: Mutex<Option<Mpi>>,
    pub threads: Threads,
    has_finished: AtomicBool,
    _coordinator: Option<Arc<Coordinator>>,
}

/// Joins a job as one of its ranks: that of `credentials`, or else the one that the environment names.
pub fn join(credentials: Option<Credentials>, settings: &Settings) -> Result<Worker> {
    let timeout = settings.checked_timeout()?;
    let budget = settings.checked_threads()?;
    let placement = if credentials.is_some() { None } else { Placement::detect()? };
    let (credentials, mpi) = match (credentials, &placement) {
        (None, Some(Placement { launcher, rank, size, .. })) if rank >= size => {
            return Err(Error::invalid(format!(
                "{launcher} made this process rank {rank} of {size}, but ranks count from 0"
            )));
        }
        (None, Some(placement)) => {
            Credentials::find(placement, MpiState::for_launcher(placement)?, timeout)?
        }
        (None, None) => (Credentials::for_first_rank(1, true)?, MpiState::find(&[])?),
        (Some(credentials), _) => {
            (credentials, MpiState::Absent("no MPI launcher brought its ranks together".to_owned()))
        }
    };
    let mailbox = Mailbox::create();
    let info = HostInfo {
        no_mpi: mpi.describe().err(),
        ..probe(&credentials.login, settings)?.with_mailbox(&mailbox)
    };
    let set_up = |rendezvous: &Rendezvous<'_>| {
        let plan = Plan::decide(&rendezvous.infos, rendezvous.size().servers)?;
        let needs_mpi = plan.route.uses_mpi() || matches!(mpi, MpiState::Running(..));
        let mut mpi = match &placement {
            Some(placement) if needs_mpi => Some(mpi.start(placement, timeout)?.1),
            _ => None,
        };
        let share = rendezvous.own().thread_budget(rendezvous.workers());
        let threads = start_threads(budget.unwrap_or(share))?;
        let (client, endpoints) = rendezvous.connect_to_shards(&plan, settings, &threads)?;
        let transport = mpi.take_if(|_| plan.route.uses_mpi());
        let mut backend =
            rendezvous.host_backend(&plan, mailbox.ok(), transport, &client, &threads)?;
        if let Some(nccl) = rendezvous.nccl_config(&plan, &endpoints) {
            let is_for_all = settings.collective == Some(Collective::Nccl);
            backend = Box::new(WithNccl::new(backend, nccl, is_for_all));
        }
        let Login { participant: rank, workers: size, .. } = credentials.login;
        let is_local = |info: &&HostInfo| info.machine == rendezvous.own().machine;
        let failure = rendezvous.participant.failure.clone();
        let communicator = Communicator::new(backend, rank, size, failure);
        Ok(Worker {
            rank,
            size,
            local_rank: rendezvous.infos[..rank].iter().filter(is_local).count(),
            run: rendezvous.infos[0].run,
            restarts: rendezvous.infos[0].restarts,
            gpu: plan.gpus[rank],
            plan: Mutex::new(plan),
            communicator: communicator.map_err(Error::from_collective)?,
            client,
            monitor: Monitor::new(rendezvous.participant.clone(), rank),
            idle_mpi: Mutex::new(mpi),
            threads,
            has_finished: AtomicBool::new(false),
            _coordinator: credentials.coordinator.clone(),
        })
    };
    let timeline = settings.timeline.as_deref();
    let worker = Rendezvous::run(&credentials.login, &info, timeout, timeline, set_up)?;
    worker.monitor.wait_or_fail(&worker.client.join())?;
    if settings.checked_replicas()? > 1 {
        // A late rank's Join must not bring the job back to a server that has lost its rows.
        worker.monitor.participant.allgather(&())?;
    }
    if worker.rank == 0 {
        let failure = worker.monitor.participant.failure.clone();
        worker.client.keep_alive(move || failure.cause().is_none());
    }
    Ok(worker)
}

fn probe(login: &Login, settings: &Settings) -> Result<HostInfo> {
    let mut info = HostInfo::probe(settings.collective.unwrap_or_default());
    info.gpus = Gpus::probe(settings.is_cpu_only && settings.collective != Some(Collective::Nccl));
    info.gpus.chosen = settings.gpu;
    if let Some(servers) = &settings.servers {
        info.servers = servers.addresses.clone();
        info.has_own_servers = servers.are_own;
    }
    info.has_replicas = settings.checked_replicas()? > 1;
    if login.participant == 0 {
        info.run = getrandom::u64().unwrap_or_default();
    }
    if login.participant == 0 && login.is_supervised {
        info.run = Environment::REAL.read(variables::RUN)?.unwrap_or(info.run);
        info.restarts = Environment::REAL.read(variables::RESTARTS)?.unwrap_or(0);
    }
    Ok(info)
}

impl Worker {
    /// Completes the collectives in flight, then serves this rank's shard until all ranks are done.
    pub fn leave(&self) -> Result<()> {
        let participant = &self.monitor.participant;
        let started = participant.waits.started();
        let need = Progress { rounds: 0, ..started };
        let drained = participant.waits.during(need, || self.communicator.drain());
        let collectives = drained.map_err(|error| self.monitor.fail_collective(error))?;
        rowferry_timeline::flush();
        participant.leave(Progress { collectives, ..started })?;
        self.has_finished.store(true, Relaxed);
        let mut left = self.communicator.leave();
        if let Some(mut mpi) = self.idle_mpi.lock().take() {
            left = left.and(mpi.leave());
        }
        participant.close();
        rowferry_timeline::flush();
        left.map_err(Error::from_collective)
    }

    /// Lets servers that outlive the job forget it. If they miss this, they do so by themselves.
    pub fn release_servers(&self) {
        if self.rank == 0 && self.plan.lock().is_connected() {
            self.client.leave(self.has_finished.load(Relaxed)).wait_for(RELEASE_TIMEOUT);
        }
    }
}

impl Rendezvous<'_> {
    /// This worker, as the shards know it.
    fn caller(&self) -> (Caller, usize, usize) {
        let job = Caller { job: self.infos[0].run, incarnation: self.infos[0].restarts };
        (job, self.login.participant, self.login.workers)
    }

    fn wait_policy(&self) -> WaitPolicy {
        WaitPolicy {
            timeout: self.timeout,
            may_spin: self.own().competitors(self.workers()) <= self.own().cores,
            cancellation: self.participant.failure.clone(),
        }
    }

    /// Starts this worker's shard if it has one, and learns where the others are.
    fn connect_to_shards(
        &self,
        plan: &Plan,
        settings: &Settings,
        threads: &Threads,
    ) -> Result<(Client, Vec<Endpoints>)> {
        let shard = (plan.servers() == 0).then(|| new_shard(threads));
        let first_holder = if shard.is_some() { 0 } else { self.login.workers };
        let neighbourhood = Neighbourhood::new(self, first_holder)?;
        let mut own = self.open_endpoints(shard.as_ref(), &neighbourhood, threads)?;
        if self.login.participant == 0 && plan.uses_nccl {
            let id = NcclLibrary::get().and_then(|nccl| nccl.unique_id());
            own.nccl = Some(id.map_err(Error::from_cuda)?.into());
        }
        let replicated = settings.servers.as_ref().filter(|_| plan.replicas() > 1);
        let replication = replicated.map(|it| self.participant.replicate(&it.addresses));
        let endpoints = self.participant.allgather(&own)?;

        let mut calls =
            rowferry_pserver::Settings::new(Some(self.caller()), &self.login.token, self.timeout);
        calls.neighbours = neighbourhood.neighbours.clone();
        calls.host = neighbourhood.host;
        let client = if let Some(servers) = &settings.servers {
            if replication.is_none() {
                // Running servers pass no bundles on to each other.
                calls.hosts = (0..servers.addresses.len()).map(|server| vec![server]).collect();
            }
            calls.replication = replication;
            servers.client_with(calls, threads)?
        } else {
            calls.hosts = neighbourhood.other_hosts();
            // These shards end with the job, so it cannot vanish from them.
            calls.lease = Some(Duration::MAX);
            let address = |(process, endpoints): (usize, &Endpoints)| match &shard {
                Some(shard) if process == self.login.participant => Address::Local(shard.clone()),
                _ => Address::Remote(endpoints.shard.clone().unwrap_or_default()),
            };
            let addresses = endpoints.iter().enumerate().skip(first_holder).map(address).collect();
            Client::new(addresses, calls, threads.handle()).map_err(Error::from_client)?
        };
        neighbourhood.serve(&endpoints, shard, Some(&client), threads)?;
        Ok((client, endpoints))
    }

    /// What carries collectives on data that is not on a GPU.
    fn host_backend(
        &self,
        plan: &Plan,
        mailbox: Option<Mailbox>,
        mpi: Option<Mpi>,
        client: &Client,
        threads: &Threads,
    ) -> Result<Box<dyn Backend>> {
        let Login { participant: rank, workers: size, .. } = *self.login;
        let mut shared_memory = None;
        if let (Some(own), Route::SharedMemory | Route::TwoLevel) = (mailbox, plan.route) {
            let all: Vec<_> =
                self.neighbours().filter_map(|rank| self.infos[rank].mailbox).collect();
            let position = self.neighbours().filter(|&neighbour| neighbour < rank).count();
            let opened = SharedMemory::open(own, position, &all, self.wait_policy());
            shared_memory = Some(opened.map_err(Error::from_collective)?);
        }
        Ok(match (mpi, shared_memory) {
            (Some(mpi), shared_memory) => {
                let all_hosts = neighbourhoods(self.workers());
                let host = shared_memory.map(|memory| Host { memory, all_hosts });
                let backend = MpiBackend::new(mpi, host, self.wait_policy());
                Box::new(backend.map_err(Error::from_collective)?)
            }
            (None, Some(shared_memory)) => Box::new(shared_memory),
            (None, None) => Box::new(Fallback::new(
                client,
                threads.handle().clone(),
                rank,
                size,
                self.wait_policy(),
            )),
        })
    }

    fn nccl_config(&self, plan: &Plan, endpoints: &[Endpoints]) -> Option<NcclConfig> {
        Some(NcclConfig {
            id: endpoints[0].nccl.as_deref()?.try_into().ok()?,
            rank: self.login.participant,
            size: self.login.workers,
            gpu: plan.gpus[self.login.participant]?,
            wait_policy: self.wait_policy(),
            fail: self.participant.fail_callback(),
        })
    }
}
