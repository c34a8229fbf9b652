//! A worker's part in a round, on all shards: in one phase, or in two.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use rowferry_table::Norms;
use tonic::Code;

use super::handle::Client;
use super::hosts::Outgoing;
use super::lookup::{self, Answers, Lookup};
use super::pending::PendingCall;
use super::send::Contribution;
use super::session::Session;
use crate::proto::{CommitRequest, Seat, SendRequest};
use crate::transport::ClientError;

type Result<T> = std::result::Result<T, ClientError>;

/// Of the gradients that the shards hold. They have the same bits on every worker.
#[derive(Debug, Default)]
pub struct HeldNorms {
    pub squares: f64,
    /// By name, if they were asked for.
    pub tables: BTreeMap<String, Norms>,
}

impl Client {
    /// Sends this worker's part of the next round; the pending call ends once all shards have
    /// applied the round. `lookups` go with it, and read the rows as they are after it.
    pub fn send(&self, contribution: Contribution, lookups: Vec<Lookup>) -> PendingCall<()> {
        self.enqueue(
            "a row update",
            |session| async move { session.send(contribution, lookups).await },
        )
    }

    /// Like `send`, but the shards only merge the gradients.
    pub fn hold(&self, contribution: Contribution, by_table: bool) -> PendingCall<HeldNorms> {
        self.enqueue(
            "a row update",
            |session| async move { session.hold(contribution, by_table).await },
        )
    }

    /// Applies the held gradients times `scale`, or drops them if there is none.
    pub fn commit(
        &self,
        optimizer: String,
        scale: Option<f32>,
        lookups: Vec<Lookup>,
    ) -> PendingCall<()> {
        // Noted at once, since the caller now updates its dense weights.
        let mut unconfirmed = self.session.unconfirmed.lock();
        let round = self.session.rounds.lock().get(&optimizer).map_or(1, |held| held + 1);
        let seat = Some(self.session.seat(&optimizer, round));
        unconfirmed.insert(optimizer.clone(), CommitRequest { seat, scale, lookups: Vec::new() });
        self.enqueue("a row update", |session| async move {
            session.commit(&optimizer, scale, lookups).await
        })
    }
}

impl Session {
    pub(super) async fn send(
        &self,
        contribution: Contribution,
        lookups: Vec<Lookup>,
    ) -> Result<()> {
        let answers = if self.may_refuse.load(Relaxed) {
            // One shard must not apply what another has no room for.
            match self.merge(&contribution, false).await {
                Ok(_) => self.decide(&contribution.optimizer, Some(1.0), &lookups).await,
                Err(error) => Err(error),
            }
        } else {
            self.apply(&contribution, &lookups).await
        };
        self.finish_round(lookups, answers)
    }

    pub(super) async fn hold(
        &self,
        contribution: Contribution,
        by_table: bool,
    ) -> Result<HeldNorms> {
        self.merge(&contribution, by_table).await.map_err(|error| self.fail(error))
    }

    pub(super) async fn commit(
        &self,
        optimizer: &str,
        scale: Option<f32>,
        lookups: Vec<Lookup>,
    ) -> Result<()> {
        let answers = self.decide(optimizer, scale, &lookups).await;
        if answers.is_ok() {
            self.unconfirmed.lock().remove(optimizer);
        }
        self.finish_round(lookups, answers)
    }

    /// Returns each shard's last part, which is still to be sent.
    async fn send_all_but_last(
        &self,
        contribution: &Contribution,
        seat: &Seat,
        hold: bool,
    ) -> Result<Vec<SendRequest>> {
        self.on_all_shards(|link| contribution.send_all_but_last(link, seat, hold)).await
    }

    async fn apply(&self, contribution: &Contribution, lookups: &[Lookup]) -> Result<Vec<Answers>> {
        let seat = &self.next_seat(&contribution.optimizer);
        loop {
            let mut last = self.send_all_but_last(contribution, seat, false).await?;
            let carry =
                |shard: usize, lookups| SendRequest { lookups, ..std::mem::take(&mut last[shard]) };
            match self.fetch_with(Some(seat), lookups, carry, |reply| reply.rows).await {
                // A backup has come in since the first parts.
                Err(error) if error.lacks_parts => {}
                outcome => return outcome,
            }
        }
    }

    async fn merge(&self, contribution: &Contribution, wants_norms: bool) -> Result<HeldNorms> {
        let seat = &self.next_seat(&contribution.optimizer);
        let replies = loop {
            let last = self.send_all_but_last(contribution, seat, true).await?;
            let calls = last.into_iter().enumerate().map(|(shard, request)| Outgoing {
                shard,
                request: SendRequest { wants_norms, ..request },
                reply_bytes: 0,
            });
            match self.call_shards(Some(seat), calls.collect()).await {
                Err(error) if error.lacks_parts => {}
                outcome => break outcome?,
            }
        };
        if let Some((shard, reply)) = replies.iter().find(|(_, reply)| !reply.refusal.is_empty()) {
            self.decide(&contribution.optimizer, None, &[]).await?;
            return Err(self.links[*shard].error(Code::ResourceExhausted, &reply.refusal));
        }
        let squares = replies.iter().flat_map(|(_, reply)| &reply.squared_norms).sum();
        let mut tables = BTreeMap::new();
        for norms in replies.iter().flat_map(|(_, reply)| &reply.norms) {
            norms.add_to(tables.entry(norms.table.clone()).or_default());
        }
        Ok(HeldNorms { squares, tables })
    }

    async fn decide(
        &self,
        optimizer: &str,
        scale: Option<f32>,
        lookups: &[Lookup],
    ) -> Result<Vec<Answers>> {
        let seat = &self.next_seat(optimizer);
        let carry = |_, lookups| CommitRequest { seat: Some(seat.clone()), scale, lookups };
        self.fetch_with(Some(seat), lookups, carry, |reply| reply.rows).await
    }

    pub(super) fn fail(&self, error: ClientError) -> ClientError {
        self.failure.get_or_init(|| error).clone()
    }

    fn finish_round(&self, lookups: Vec<Lookup>, answers: Result<Vec<Answers>>) -> Result<()> {
        let answers = answers.map_err(|error| self.fail(error));
        let outcome = answers.as_ref().map(drop).map_err(ClientError::clone);
        lookup::resolve(lookups, answers);
        outcome
    }
}
