//! What a job's handles share, and how a failure in any of them ends the job.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rowferry_collective::{CollectiveError, Communicator, Mpi, WaitPolicy};
use rowferry_pserver::{Client, Contribution, PendingCall, Threads, proto};
use rowferry_timeline as timeline;

use crate::bootstrap::Equipment;
use crate::control::{Hub, Member, Progress};
use crate::{Error, ErrorKind, Plan, Result};

/// A broken link is usually a symptom. This is how long the hub gets to name the cause.
const VERDICT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub threads: usize,
    pub gpu: Option<usize>,
    /// The same on all ranks, and in all restarts of the job.
    pub run: u64,
}

pub(crate) struct Core {
    pub identity: Identity,
    pub plan: Mutex<Plan>,
    pub communicator: Communicator,
    pub client: Client,
    pub member: Member,
    /// The tables that the job has declared.
    pub tables: Mutex<Vec<Arc<proto::Table>>>,
    /// Set from the start of a step until it is committed.
    pub is_in_step: AtomicBool,
    /// Set if a load may come and mend `lost_rows`, as when a folder with checkpoints is open.
    pub expects_load: AtomicBool,
    /// By table, which server was found to have lost rows.
    pub lost_rows: Mutex<BTreeMap<String, Error>>,
    has_finished: AtomicBool,
    idle_mpi: Mutex<Option<Mpi>>,
    process: u32,
    last_send: Mutex<Option<PendingCall<()>>>,
    pub pool: Threads,
    _hub: Option<Arc<Hub>>,
}

pub(crate) fn start_threads(budget: usize) -> Result<Threads> {
    Threads::start(budget).map_err(Error::cannot("start the threads for rows"))
}

impl Core {
    pub(crate) fn new(member: Member, equipment: Equipment, hub: Option<Arc<Hub>>) -> Self {
        let Equipment { identity, plan, communicator, idle_mpi, client, pool } = equipment;
        Self {
            identity,
            plan: Mutex::new(plan),
            communicator,
            client,
            member,
            tables: Mutex::default(),
            is_in_step: AtomicBool::new(false),
            expects_load: AtomicBool::new(false),
            lost_rows: Mutex::default(),
            has_finished: AtomicBool::new(false),
            idle_mpi: Mutex::new(idle_mpi),
            process: std::process::id(),
            last_send: Mutex::new(None),
            pool,
            _hub: hub,
        }
    }

    pub(crate) fn is_forked(&self) -> bool {
        std::process::id() != self.process
    }

    /// Ends the job, unless this process is only a fork of one of its ranks.
    pub(crate) fn abort(&self, cause: &str) {
        if !self.is_forked() {
            // The launcher may end this process as soon as it hears.
            timeline::flush();
            self.member.fail(cause);
        }
    }

    pub(crate) fn check_is_not_forked(&self) -> Result<()> {
        if !self.is_forked() {
            return Ok(());
        }
        let rank = self.identity.rank;
        Err(Error::invalid(format!(
            "this process is a fork of rank {rank}, and no rank itself; use the job and its variables only in the parent"
        )))
    }

    /// Fails `call` if the job has ended.
    pub(crate) fn check_alive(&self, call: &str) -> Result<()> {
        self.check_is_not_forked()?;
        self.member.alarm().cause().map_or(Ok(()), |cause| Err(self.interrupted(cause, call)))
    }

    pub(crate) fn check_no_rows_are_lost(&self) -> Result<()> {
        let lost = self.lost_rows.lock().values().next().cloned();
        lost.map_or(Ok(()), |error| Err(self.fail(error)))
    }

    /// The error for a `call` that the end of the job has cut short. The hub hears of the call too.
    fn interrupted(&self, cause: &str, call: &str) -> Error {
        let witness = format!("rank {} was in {call}", self.identity.rank);
        self.member.say_interrupted(&witness);
        Error::new(self.member.alarm().kind(), format!("{cause}; {witness}"))
    }

    /// Ends the job because of `error`, and returns what the caller should see.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.abort(&error.to_string());
        error
    }

    /// Like `fail`, for a wait whose error may only follow from the job's end.
    fn fail_in(&self, call: &str, error: Error) -> Error {
        let verdict = match error.kind() {
            ErrorKind::System => self.member.await_verdict(VERDICT_TIMEOUT),
            ErrorKind::Aborted => self.member.alarm().cause(),
            _ => None,
        };
        verdict.map_or_else(|| self.fail(error), |cause| self.interrupted(cause, call))
    }

    pub(crate) fn fail_collective(&self, mut error: CollectiveError) -> Error {
        let mut name = "a collective".to_owned();
        match &mut error {
            CollectiveError::Stalled { sequence, missing, .. } if missing.is_empty() => {
                *missing = self.member.ranks_behind(*sequence);
            }
            CollectiveError::Interrupted { call, .. } => name = call.clone(),
            _ => {}
        }
        self.fail_in(&name, Error::from_collective(error))
    }

    /// Waits for the parameter servers. A refused request leaves the job running.
    pub(crate) fn wait<T>(&self, pending: &PendingCall<T>) -> Result<T> {
        self.wait_behind(u64::MAX, pending)
    }

    /// Like `wait`, for a call that was made when this rank had started at most so many `rounds`.
    pub(crate) fn wait_behind<T>(&self, rounds: u64, pending: &PendingCall<T>) -> Result<T> {
        self.check_is_not_forked()?;
        let need = Progress { collectives: 0, rounds: rounds.min(self.rounds()) };
        timeline::wait(pending.call(), || self.member.waits().during(need, || self.watch(pending)))
    }

    /// How many rounds this rank has started.
    pub(crate) fn rounds(&self) -> u64 {
        self.member.waits().started().rounds
    }

    fn watch<T>(&self, pending: &PendingCall<T>) -> Result<T> {
        loop {
            if let Some(result) = pending.wait_for(WaitPolicy::POLL) {
                return result.map_err(Error::from_client).map_err(|error| match error.kind() {
                    kind if kind.spares_the_job() => error,
                    kind => self.fail_in(
                        pending.call(),
                        Error::new(kind, format!("in {}, {error}", pending.call())),
                    ),
                });
            }
            rowferry_collective::check_signals();
            let needed = Progress { collectives: 0, rounds: self.rounds() };
            if let Some(obstacle) = self.member.alarm().obstacle(needed) {
                return Err(self.fail_in(pending.call(), Error::aborted(obstacle)));
            }
        }
    }

    /// Waits for something that the job cannot go on without.
    pub(crate) fn wait_or_fail<T>(&self, pending: &PendingCall<T>) -> Result<T> {
        self.wait(pending).map_err(|error| self.fail(error))
    }

    /// Starts this rank's part of a round that changes rows. At most one is ever in flight.
    pub(crate) fn end_round(
        &self,
        optimizer: &str,
        start: impl FnOnce(&Client) -> PendingCall<()>,
    ) -> Result<()> {
        self.begin_round(optimizer)?;
        *self.last_send.lock() = Some(start(&self.client));
        Ok(())
    }

    /// Has the shards merge and hold the gradients, and returns their sum of squares.
    pub(crate) fn hold(&self, contribution: Contribution) -> Result<f64> {
        self.begin_round(&contribution.optimizer)?;
        self.wait_or_fail(&self.client.stage(contribution))
    }

    fn begin_round(&self, optimizer: &str) -> Result<()> {
        self.settle()?;
        self.member.waits().start_round(optimizer);
        Ok(())
    }

    /// Lets servers that outlive the job forget it. If they miss this, they do so by themselves.
    pub(crate) fn release_servers(&self) {
        if self.identity.rank == 0 && self.plan.lock().is_connected() {
            self.client.leave(self.has_finished.load(Relaxed)).wait_for(VERDICT_TIMEOUT);
        }
    }

    /// Waits until the last round that this rank sent has been applied.
    pub(crate) fn settle(&self) -> Result<()> {
        let last_send = self.last_send.lock().take();
        last_send.map_or(Ok(()), |pending| self.wait_or_fail(&pending))
    }

    /// Completes what is in flight, then serves this rank's shard until all ranks are done.
    pub(crate) fn leave(&self) -> Result<()> {
        self.check_alive("the end of the job")?;
        self.settle()?;
        let all = Progress { rounds: 0, ..self.member.waits().started() };
        let drained = self.member.waits().during(all, || self.communicator.drain());
        let collectives = drained.map_err(|error| self.fail_collective(error))?;
        timeline::flush();
        self.member.leave(Progress { collectives, rounds: self.rounds() })?;
        self.has_finished.store(true, Relaxed);
        let idle_mpi = self.idle_mpi.lock().take();
        let left = self.communicator.leave().and(idle_mpi.map_or(Ok(()), |mut mpi| mpi.leave()));
        self.member.close();
        timeline::flush();
        left.map_err(Error::from_collective)
    }
}
