//! Carries out the verdicts of [`Rounds`]: parks calls, closes rounds and wakes the parked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rowferry_kernels::Executor;
use tokio::sync::watch;
use tonic::Status;

use super::sequence::{Arrival, Refusal, Rounds, Verdict};
use crate::host::compute;
use crate::limits;
use crate::proto::Seat;
use crate::replica::Fault;

/// The last finished round and how it ended. It is kept for workers that lost their reply.
type Outcome<R> = Option<(u64, Result<R, Status>)>;

/// A job's barriers, by name. Each begins when it is first named.
pub(crate) struct Barriers<P, R> {
    workers: usize,
    timeout: Duration,
    by_name: Mutex<BTreeMap<String, Arc<Barrier<P, R>>>>,
}

impl<P: Send + 'static, R: Clone + Send + Sync + 'static> Barriers<P, R> {
    pub(crate) fn new(workers: usize, timeout: Duration) -> Self {
        Self { workers, timeout, by_name: Mutex::default() }
    }

    /// The calls that are waiting for other workers.
    pub(crate) fn waiting(&self) -> usize {
        self.by_name.lock().values().map(|barrier| barrier.parked.load(Relaxed)).sum()
    }

    /// Frees what the rounds hold, and returns how many were half sent. Their numbers go on.
    pub(crate) fn abandon(&self) -> usize {
        self.by_name.lock().values().filter(|barrier| barrier.abandon()).count()
    }

    /// Whether a round has all its parts, and no outcome yet.
    pub(crate) fn is_closing(&self) -> bool {
        self.by_name.lock().values().any(|barrier| {
            let published = barrier.outcome.borrow().as_ref().map_or(0, |(round, _)| *round);
            barrier.rounds.lock().last_complete() != published
        })
    }

    /// Whether the last outcome of some barrier is like this.
    pub(crate) fn any(&self, is_like: impl Fn(&R) -> bool) -> bool {
        let is_like = |last: &Outcome<R>| matches!(last, Some((_, Ok(left))) if is_like(left));
        self.by_name.lock().values().any(|barrier| is_like(&barrier.outcome.borrow()))
    }

    /// Each barrier's name, and its last round with the outcome.
    pub(crate) fn finished(&self) -> Result<Vec<(String, u64, R)>, Status> {
        let last = |(name, barrier): (&String, &Arc<Barrier<P, R>>)| {
            let (round, outcome) = barrier.outcome.borrow().clone()?;
            Some(outcome.map(|outcome| (name.clone(), round, outcome)))
        };
        self.by_name.lock().iter().filter_map(last).collect()
    }

    pub(crate) fn get(&self, name: &str) -> Result<Arc<Barrier<P, R>>, Status> {
        let mut by_name = self.by_name.lock();
        if let Some(barrier) = by_name.get(name) {
            return Ok(barrier.clone());
        }
        if name.len() > limits::NAME_BYTES || by_name.len() >= limits::OPTIMIZERS {
            return Err(Status::invalid_argument(format!(
                "a job has at most {} optimizers, with names of at most {} bytes",
                limits::OPTIMIZERS,
                limits::NAME_BYTES
            )));
        }
        let barrier = Arc::new(Barrier {
            rounds: Mutex::new(Rounds::new(self.workers)),
            outcome: watch::Sender::new(None),
            in_flight: AtomicUsize::new(0),
            parked: AtomicUsize::new(0),
            timeout: self.timeout,
        });
        by_name.insert(name.to_owned(), barrier.clone());
        Ok(barrier)
    }
}

/// Where the workers wait for each other, in one sequence of rounds.
pub(crate) struct Barrier<P, R> {
    rounds: Mutex<Rounds<P>>,
    outcome: watch::Sender<Outcome<R>>,
    /// The calls that are under way, and those of them that wait for other workers.
    in_flight: AtomicUsize,
    parked: AtomicUsize,
    timeout: Duration,
}

impl<P: Send + 'static, R: Clone + Send + Sync + 'static> Barrier<P, R> {
    fn abandon(&self) -> bool {
        // A call that is under way has a deadline of its own, and an outcome to collect.
        if self.in_flight.load(Relaxed) > 0 {
            return false;
        }
        let Some(was_half_sent) = self.rounds.lock().abandon() else { return false };
        self.outcome.send_if_modified(|outcome| {
            if let Some((round, result @ Ok(_))) = outcome {
                let why = format!("round {round} ended longer ago than the job's timeout");
                *result = Err(Status::deadline_exceeded(why));
            }
            false
        });
        was_half_sent
    }

    /// Has a new barrier go on where that of another replica is.
    pub(crate) fn resume(&self, finished: u64, outcome: R) {
        self.rounds.lock().resume(finished);
        self.outcome.send_replace(Some((finished, Ok(outcome))));
    }

    /// Hands in one part. For a last part, returns what `close` made of the round before
    /// and of all the parts of this one. `cost` is about how many values that takes for one part.
    pub(crate) async fn arrive(
        self: Arc<Self>,
        executor: &Executor,
        seat: &Seat,
        payload: P,
        cost: fn(&P) -> usize,
        close: impl FnOnce(Option<R>, Vec<Vec<P>>) -> Result<R, Status> + Send + 'static,
    ) -> Result<Option<R>, Status> {
        let _in_flight = Counted::new(&self.in_flight);
        let Seat { round, part, is_last, .. } = *seat;
        let arrival = Arrival { round, worker: seat.worker as usize, part, is_last };
        let verdict = self.rounds.lock().arrive(arrival, payload);
        match verdict.map_err(refused)? {
            Verdict::Noted => return Ok(None),
            Verdict::Wait => {}
            Verdict::Close(sends) => {
                let barrier = self.clone();
                let values = sends.iter().flatten().map(cost).sum();
                let close = move || {
                    let before =
                        barrier.outcome.borrow().clone().and_then(|(_, result)| result.ok());
                    let result = close(before, sends);
                    barrier.rounds.lock().finish();
                    Ok(barrier.outcome.send_replace(Some((round, result))))
                };
                compute(executor, values, close).await?;
            }
        }
        self.outcome_from(round).await?.map(Some)
    }

    /// Waits until `round` has finished.
    pub(crate) async fn wait_for_round(self: Arc<Self>, round: u64) -> Result<(), Status> {
        if round == 0 { Ok(()) } else { self.outcome_from(round).await.map(drop) }
    }

    /// The outcome of `round`, or of a later one.
    async fn outcome_from(&self, round: u64) -> Result<Result<R, Status>, Status> {
        let _parked = Counted::new(&self.parked);
        let mut outcomes = self.outcome.subscribe();
        let finished = outcomes.wait_for(|last| last.as_ref().is_some_and(|last| last.0 >= round));
        let outcome = tokio::time::timeout(self.timeout, finished).await;
        let result = outcome.ok().and_then(|last| Some(last.ok()?.as_ref()?.1.clone()));
        result.ok_or_else(|| {
            Status::deadline_exceeded(format!(
                "round {round}: nothing came from ranks {:?} in {:.0?}; read their logs, or raise \
                 the timeout if they are only slow",
                self.rounds.lock().missing(),
                self.timeout
            ))
        })
    }
}

fn refused(refusal: Refusal) -> Status {
    let status = Status::failed_precondition(refusal.to_string());
    match refusal {
        Refusal::PartsMissing { .. } => Fault::LacksParts.mark(status),
        _ => status,
    }
}

/// Counts a call for as long as this lives, also if it is cancelled.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
