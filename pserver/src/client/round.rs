//! A worker's part in a round, on all shards: in one phase, or in two.

use std::sync::atomic::Ordering::Relaxed;

use tonic::Code;

use super::handle::Client;
use super::lookup::{self, Answers, Lookup};
use super::pending::PendingCall;
use super::send::Contribution;
use super::session::Session;
use crate::proto::{CommitRequest, SendRequest};
use crate::transport::ClientError;

type Result<T> = std::result::Result<T, ClientError>;

impl Client {
    /// Sends this worker's part of the next round; the pending call ends once all shards have
    /// applied the round. `lookups` go with it, and read the rows as they are after it.
    pub fn send(&self, contribution: Contribution, lookups: Vec<Lookup>) -> PendingCall<()> {
        self.enqueue(
            "a row update",
            |session| async move { session.send(contribution, lookups).await },
        )
    }

    /// Like `send`, but the shards only merge the gradients. The pending call has their sum of squares.
    pub fn hold(&self, contribution: Contribution) -> PendingCall<f64> {
        self.enqueue("a row update", |session| async move {
            session.hold(&contribution).await.map_err(|error| session.fail(error))
        })
    }

    /// Applies the held gradients times `scale`, or drops them if there is none.
    pub fn commit(
        &self,
        optimizer: String,
        scale: Option<f32>,
        lookups: Vec<Lookup>,
    ) -> PendingCall<()> {
        self.enqueue("a row update", |session| async move {
            let answers = session.commit(&optimizer, scale, &lookups).await;
            session.finish_round(lookups, answers)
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
            match self.hold(&contribution).await {
                Ok(_) => self.commit(&contribution.optimizer, Some(1.0), &lookups).await,
                Err(error) => Err(error),
            }
        } else {
            self.apply(&contribution, &lookups).await
        };
        self.finish_round(lookups, answers)
    }

    async fn apply(&self, contribution: &Contribution, lookups: &[Lookup]) -> Result<Vec<Answers>> {
        let seat = &self.next_seat(&contribution.optimizer);
        let version = &self.latest_version();
        self.on_all_shards(|link| async move {
            let last = contribution.send_all_but_last(link, seat, false).await?;
            let end =
                |lookups| async move { Ok(link.call(SendRequest { lookups, ..last }).await?.rows) };
            lookup::piggyback(link, lookups, version, end).await
        })
        .await
    }

    async fn hold(&self, contribution: &Contribution) -> Result<f64> {
        let seat = &self.next_seat(&contribution.optimizer);
        let replies = self.on_all_shards(|link| async move {
            link.call(contribution.send_all_but_last(link, seat, true).await?).await
        });
        let replies = replies.await?;
        if let Some((link, reply)) =
            self.links.iter().zip(&replies).find(|(_, reply)| !reply.refusal.is_empty())
        {
            self.commit(&contribution.optimizer, None, &[]).await?;
            return Err(link.error(Code::ResourceExhausted, &reply.refusal));
        }
        Ok(replies.iter().flat_map(|reply| &reply.squared_norms).sum())
    }

    async fn commit(
        &self,
        optimizer: &str,
        scale: Option<f32>,
        lookups: &[Lookup],
    ) -> Result<Vec<Answers>> {
        let seat = &self.next_seat(optimizer);
        let version = &self.latest_version();
        self.on_all_shards(|link| {
            let end = move |lookups| async move {
                let request = CommitRequest { seat: Some(seat.clone()), scale, lookups };
                Ok(link.call(request).await?.rows)
            };
            lookup::piggyback(link, lookups, version, end)
        })
        .await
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
