//! The jobs that have joined a shard, and each one's rounds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tonic::Status;

use super::meeting::Meeting;
use super::requests::Delivery;
use crate::limits;
use crate::proto::{Caller, JoinRequest};

pub(super) struct Job {
    incarnation: u64,
    workers: usize,
    timeout: Duration,
    optimizers: Mutex<HashMap<String, Arc<Meeting<Delivery, ()>>>>,
}

impl Job {
    /// The rounds of the optimizer with this name, which begin when it is first named.
    pub(super) fn optimizer(&self, name: &str) -> Result<Arc<Meeting<Delivery, ()>>, Status> {
        let mut optimizers = self.optimizers.lock();
        if let Some(meeting) = optimizers.get(name) {
            return Ok(meeting.clone());
        }
        if name.len() > limits::NAME_BYTES || optimizers.len() >= limits::OPTIMIZERS {
            return Err(Status::invalid_argument(format!(
                "a job has at most {} optimizers, with names of at most {} bytes",
                limits::OPTIMIZERS,
                limits::NAME_BYTES
            )));
        }
        let meeting = Meeting::new(self.workers, self.timeout);
        optimizers.insert(name.to_owned(), meeting.clone());
        Ok(meeting)
    }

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
        let timeout = Duration::from_millis(request.timeout_ms);
        let incarnation = caller.incarnation;
        let job = Job { incarnation, workers, timeout, optimizers: Mutex::default() };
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
        Ok(job)
    }
}
