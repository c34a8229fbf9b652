//! The jobs that have joined a shard, and each one's rounds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Status;

use super::exchange::{Combined, Offer};
use super::lease::Lease;
use super::meeting::Meetings;
use super::requests::Delivery;
use super::step::Held;
use crate::limits;
use crate::proto::{Caller, JoinRequest};

const FORGOTTEN_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Job {
    pub lease: Arc<Lease>,
    workers: usize,
    timeout: Duration,
    pub optimizers: Meetings<Delivery, Held>,
    pub channels: Meetings<Offer, Combined>,
}

impl Job {
    fn new(request: &JoinRequest) -> Self {
        let (caller, workers) = (request.caller.unwrap_or_default(), request.workers as usize);
        let timeout = Duration::from_millis(request.timeout_ms);
        let term =
            if request.lease_ms == 0 { timeout } else { Duration::from_millis(request.lease_ms) };
        // The name goes into logs and other users' terminals.
        let mut name: String =
            request.name.chars().filter(|c| !c.is_control()).take(limits::NAME_BYTES).collect();
        if name.is_empty() {
            name = format!("job {:016x}", caller.job);
        }
        Self {
            lease: Arc::new(Lease::new(caller, name, term, Instant::now())),
            workers,
            timeout,
            optimizers: Meetings::new(workers, timeout),
            channels: Meetings::new(workers, timeout),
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
pub(super) struct Jobs(Mutex<HashMap<u64, Arc<Job>>>);

impl Jobs {
    pub(super) fn join(&self, request: &JoinRequest) -> Result<(), Status> {
        let (caller, workers) = (request.caller.unwrap_or_default(), request.workers as usize);
        if !(1..=limits::WORKERS).contains(&workers) {
            let most = limits::WORKERS;
            return Err(Status::invalid_argument(format!(
                "a job has 1 to {most} workers, not {workers}"
            )));
        }
        let mut jobs = self.0.lock();
        if let Some(job) = jobs.get(&caller.job) {
            job.check_incarnation(caller)?;
            if job.incarnation() == caller.incarnation {
                return if job.workers == workers {
                    Ok(())
                } else {
                    let known = job.workers;
                    Err(Status::failed_precondition(format!(
                        "the job has {known} workers, not {workers}"
                    )))
                };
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
        let job = Job::new(request);
        tracing::info!(job = job.lease.name, workers, "a job joined");
        if let Some(earlier) = jobs.insert(caller.job, Arc::new(job)) {
            earlier.lease.end("it has restarted");
        }
        Ok(())
    }

    pub(super) fn find(&self, caller: Caller) -> Result<Arc<Job>, Status> {
        let job = self.0.lock().get(&caller.job).cloned();
        let job = job.filter(|job| caller.incarnation <= job.incarnation()).ok_or_else(|| {
            Status::failed_precondition(
                "this server does not know the job, so it may have been restarted; start the job again",
            )
        })?;
        job.check_incarnation(caller)?;
        if let Some(why) = job.lease.ending() {
            return Err(Status::failed_precondition(why));
        }
        job.lease.renew(Instant::now());
        Ok(job)
    }

    pub(super) fn leave(&self, caller: Caller) {
        let mut jobs = self.0.lock();
        if let Some(job) = jobs.get(&caller.job).filter(|job| job.lease.caller == caller) {
            job.lease.end("it has left");
            tracing::info!(job = job.lease.name, "a job left");
            jobs.remove(&caller.job);
        }
    }

    /// Frees the rounds of jobs that have lapsed, and been silent for longer than they wait themselves.
    /// Returns whether any was half sent.
    pub(super) fn sweep(&self, now: Instant) -> bool {
        let mut has_dropped = false;
        self.0.lock().retain(|_, job| {
            let (silence, is_live) = (job.lease.silence(now), job.lease.is_live(now));
            if !is_live
                && silence > job.timeout
                && job.optimizers.abandon() + job.channels.abandon() > 0
            {
                tracing::warn!(job = job.lease.name, "dropped the half-sent round of a silent job");
                has_dropped = true;
            }
            is_live || silence < FORGOTTEN_AFTER
        });
        has_dropped
    }

    /// The number of jobs, and of their ranks that wait for others in a round.
    pub(super) fn census(&self) -> (usize, usize) {
        let jobs = self.0.lock();
        (
            jobs.len(),
            jobs.values().map(|job| job.optimizers.waiting() + job.channels.waiting()).sum(),
        )
    }
}
