//! The jobs that have joined a shard, and each one's rounds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Status;

use super::exchange::{Combined, Offer};
use super::meeting::Meetings;
use super::requests::Delivery;
use super::step::Held;
use crate::limits;
use crate::proto::{Caller, JoinRequest};

const FORGOTTEN_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Job {
    incarnation: u64,
    workers: usize,
    last_heard: Mutex<Instant>,
    pub optimizers: Meetings<Delivery, Held>,
    pub lanes: Meetings<Offer, Combined>,
}

impl Job {
    fn check_incarnation(&self, caller: Caller) -> Result<(), Status> {
        if caller.incarnation >= self.incarnation {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "this call is from incarnation {} of the job, which has since restarted as {}",
            caller.incarnation, self.incarnation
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
            if job.incarnation == caller.incarnation {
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
        jobs.retain(|_, job| job.last_heard.lock().elapsed() < FORGOTTEN_AFTER);
        if jobs.len() >= limits::JOBS {
            // Jobs that crash never leave. The one that has been silent for longest makes room.
            let stalest =
                jobs.iter().min_by_key(|(_, job)| *job.last_heard.lock()).map(|(&id, _)| id);
            stalest.and_then(|id| jobs.remove(&id));
        }
        tracing::info!(job = format_args!("{:016x}", caller.job), workers, "a job joined");
        let timeout = Duration::from_millis(request.timeout_ms);
        let incarnation = caller.incarnation;
        let (optimizers, lanes) =
            (Meetings::new(workers, timeout), Meetings::new(workers, timeout));
        let job =
            Job { incarnation, workers, last_heard: Mutex::new(Instant::now()), optimizers, lanes };
        jobs.insert(caller.job, Arc::new(job));
        Ok(())
    }

    pub(super) fn find(&self, caller: Caller) -> Result<Arc<Job>, Status> {
        let job = self.0.lock().get(&caller.job).cloned();
        let job = job.filter(|job| caller.incarnation <= job.incarnation).ok_or_else(|| {
            Status::failed_precondition(
                "this server does not know the job. If the server was restarted, its rows are gone",
            )
        })?;
        job.check_incarnation(caller)?;
        *job.last_heard.lock() = Instant::now();
        Ok(job)
    }

    pub(super) fn leave(&self, caller: Caller) {
        let mut jobs = self.0.lock();
        if jobs.get(&caller.job).is_some_and(|job| job.incarnation == caller.incarnation) {
            jobs.remove(&caller.job);
            tracing::info!(job = format_args!("{:016x}", caller.job), "a job left");
        }
    }

    /// The number of jobs, and of their ranks that wait for others in a round.
    pub(super) fn census(&self) -> (usize, usize) {
        let jobs = self.0.lock();
        (jobs.len(), jobs.values().map(|job| job.optimizers.waiting() + job.lanes.waiting()).sum())
    }
}
