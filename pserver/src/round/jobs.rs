//! The jobs that have joined a shard, and each one's rounds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Status;

use super::barrier::Barriers;
use super::exchange::{Combined, ExchangeInput};
use super::step::MaybeHeld;
use crate::catalog::Lease;
use crate::catalog::requests::SendPart;
use crate::limits;
use crate::proto::{Caller, JoinRequest};
use crate::replica::Pair;
use crate::shard::Stash;

const FORGOTTEN_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) struct Job {
    pub lease: Arc<Lease>,
    pub workers: usize,
    timeout: Duration,
    pub optimizers: Barriers<SendPart, MaybeHeld>,
    pub channels: Barriers<ExchangeInput, Combined>,
    /// By table.
    pub stashes: Mutex<HashMap<String, Arc<Stash>>>,
    /// If the job has two replicas.
    pub pair: Option<Arc<Pair>>,
}

impl Job {
    fn new(request: &JoinRequest, pair: Option<Arc<Pair>>) -> Self {
        let caller = request.caller.unwrap_or_default();
        let workers = request.workers as usize;
        let timeout = Duration::from_millis(request.timeout_ms);
        let ttl =
            if request.lease_ms == 0 { timeout } else { Duration::from_millis(request.lease_ms) };
        // The name goes into logs and other users' terminals.
        let mut name: String =
            request.name.chars().filter(|c| !c.is_control()).take(limits::NAME_BYTES).collect();
        if name.is_empty() {
            name = format!("job {:016x}", caller.job);
        }
        Self {
            lease: Arc::new(Lease::new(caller, name, ttl, Instant::now())),
            workers,
            timeout,
            optimizers: Barriers::new(workers, timeout),
            channels: Barriers::new(workers, timeout),
            stashes: Mutex::default(),
            pair,
        }
    }

    fn incarnation(&self) -> u64 {
        self.lease.caller.incarnation
    }

    fn check_incarnation(&self, caller: Caller) -> Result<(), Status> {
        if caller.incarnation >= self.incarnation() {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "this call is from incarnation {} of the job, which has since restarted as {}",
            caller.incarnation,
            self.incarnation()
        )))
    }
}

#[derive(Default)]
pub(crate) struct Jobs(Mutex<HashMap<u64, Arc<Job>>>);

impl Jobs {
    /// A job that is here already stays as it is, unless it joins `anew`.
    pub(crate) fn join(
        &self,
        request: &JoinRequest,
        pair: Option<Arc<Pair>>,
        anew: bool,
    ) -> Result<(), Status> {
        let caller = request.caller.unwrap_or_default();
        let workers = request.workers as usize;
        if !(1..=limits::WORKERS).contains(&workers) {
            let why = format!("a job has 1 to {} workers, not {workers}", limits::WORKERS);
            return Err(Status::invalid_argument(why));
        }
        let mut jobs = self.0.lock();
        if let Some(job) = jobs.get(&caller.job) {
            job.check_incarnation(caller)?;
            if job.incarnation() == caller.incarnation && !anew {
                if job.workers == workers {
                    return Ok(());
                }
                let why = format!("the job has {} workers, not {workers}", job.workers);
                return Err(Status::failed_precondition(why));
            }
        }
        limits::reserve_descriptors(workers)
            .map_err(|error| Status::failed_precondition(error.to_string()))?;
        if jobs.len() >= limits::JOBS {
            // Jobs that crash never leave. The one that has been silent for longest makes room.
            let stalest =
                jobs.values().map(|job| &job.lease).min_by_key(|lease| lease.last_heard());
            if let Some(lease) = stalest.cloned() {
                lease.end("the server had too many jobs");
                jobs.remove(&lease.caller.job);
            }
        }
        let job = Job::new(request, pair);
        tracing::info!(job = job.lease.name, workers, "a job joined");
        if let Some(earlier) = jobs.insert(caller.job, Arc::new(job)) {
            earlier.lease.end("it has restarted");
        }
        Ok(())
    }

    /// Unlike `find`, this is no sign of the job's life.
    pub(crate) fn get(&self, job: u64) -> Option<Arc<Job>> {
        self.0.lock().get(&job).cloned()
    }

    pub(crate) fn find(&self, caller: Option<Caller>) -> Result<Arc<Job>, Status> {
        let caller = caller.unwrap_or_default();
        let job = self.get(caller.job);
        let job = job.filter(|job| caller.incarnation <= job.incarnation()).ok_or_else(|| {
            Status::failed_precondition(
                "this server does not know the job, so it may have been restarted; start the job again",
            )
        })?;
        job.check_incarnation(caller)?;
        if let Some(why) = job.lease.end_reason() {
            return Err(Status::failed_precondition(why));
        }
        job.lease.renew(Instant::now());
        Ok(job)
    }

    pub(crate) fn leave(&self, caller: Caller) {
        let mut jobs = self.0.lock();
        if let Some(job) = jobs.get(&caller.job).filter(|job| job.lease.caller == caller) {
            job.lease.end("it has left");
            tracing::info!(job = job.lease.name, "a job left");
            jobs.remove(&caller.job);
        }
    }

    /// Frees the rounds of jobs that have expired, and been silent for longer than they wait themselves.
    /// Returns whether any was half sent.
    pub(crate) fn sweep(&self, now: Instant) -> bool {
        let mut has_dropped = false;
        self.0.lock().retain(|_, job| {
            let silence = job.lease.silence(now);
            let is_live = job.lease.is_live(now);
            let has_given_up = !is_live && silence > job.timeout;
            if has_given_up && job.optimizers.abandon() + job.channels.abandon() > 0 {
                tracing::warn!(job = job.lease.name, "dropped the half-sent round of a silent job");
                has_dropped = true;
            }
            if has_given_up && let Some(mut stashes) = job.stashes.try_lock() {
                stashes.clear();
            }
            is_live || silence < FORGOTTEN_AFTER
        });
        has_dropped
    }

    /// The jobs that have joined and not left.
    pub(crate) fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// The ranks that wait for others in a round.
    pub(crate) fn waiting_ranks(&self) -> usize {
        self.0.lock().values().map(|job| job.optimizers.waiting() + job.channels.waiting()).sum()
    }
}
