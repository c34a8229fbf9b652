//! Carries out the verdicts of [`Rounds`]: parks calls, closes rounds and wakes the parked.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;

use super::compute;
use crate::proto::Seat;
use crate::rounds::{Arrival, Rounds, Verdict};

/// What a worker brings to a round.
pub(super) trait Payload: Send + 'static {
    /// About how many values closing the round has to go through for this payload.
    fn values(&self) -> usize;
}

/// The last finished round and how it ended. It is kept for workers that lost their reply.
type Outcome<R> = Option<(u64, Result<R, Status>)>;

pub(super) struct Meeting<P, R> {
    rounds: Mutex<Rounds<P>>,
    outcome: watch::Sender<Outcome<R>>,
    timeout: Duration,
}

impl<P: Payload, R: Clone + Send + Sync + 'static> Meeting<P, R> {
    pub(super) fn new(workers: usize, timeout: Duration) -> Arc<Self> {
        let rounds = Mutex::new(Rounds::new(workers));
        Arc::new(Self { rounds, outcome: watch::Sender::new(None), timeout })
    }

    /// Hands in one part. For a last part, returns what `close` made of the whole round.
    pub(super) async fn attend(
        self: Arc<Self>,
        seat: &Seat,
        payload: P,
        close: impl FnOnce(Vec<Vec<P>>) -> Result<R, Status> + Send + 'static,
    ) -> Result<Option<R>, Status> {
        let Seat { round, part, is_last, .. } = *seat;
        let arrival = Arrival { round, worker: seat.worker as usize, part, is_last };
        let verdict = self.rounds.lock().arrive(arrival, payload);
        match verdict.map_err(|refusal| Status::failed_precondition(refusal.to_string()))? {
            Verdict::Noted => return Ok(None),
            Verdict::Wait => {}
            Verdict::Close(sends) => {
                let meeting = self.clone();
                let values = sends.iter().flatten().map(P::values).sum();
                let close = move || {
                    let result = close(sends);
                    meeting.rounds.lock().finish();
                    Ok(meeting.outcome.send_replace(Some((round, result))))
                };
                compute(values, close).await?;
            }
        }
        self.outcome_from(round).await?.map(Some)
    }

    /// Waits until `round` has finished.
    pub(super) async fn reached(self: Arc<Self>, round: u64) -> Result<(), Status> {
        if round == 0 { Ok(()) } else { self.outcome_from(round).await.map(drop) }
    }

    /// The outcome of `round`, or of a later one.
    async fn outcome_from(&self, round: u64) -> Result<Result<R, Status>, Status> {
        let mut outcomes = self.outcome.subscribe();
        let reached = outcomes.wait_for(|last| last.as_ref().is_some_and(|last| last.0 >= round));
        let outcome = tokio::time::timeout(self.timeout, reached).await;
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
