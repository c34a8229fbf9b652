//! Rounds of dense data, for jobs whose collectives have no other route.

use std::sync::Arc;

use prost::Message;
use rowferry_serialization::Envelope;

use super::hosts::Outgoing;
use super::session::Session;
use crate::proto::{Combine, ExchangeReply, ExchangeRequest, Seat};
use crate::transport::ClientError;

/// A sequence of exchanges, one at a time. Channels run beside each other and beside the rows.
pub struct ExchangeChannel {
    pub(super) session: Arc<Session>,
    pub(super) name: String,
    /// By shard.
    pub(super) rounds: Vec<u64>,
}

impl ExchangeChannel {
    /// Gives `slices[s]` to shard `s`, and returns those shards' replies. All workers must pass
    /// equally many.
    pub async fn exchange(
        &mut self,
        combine: Combine,
        share: f32,
        slices: Vec<Envelope>,
    ) -> Result<Vec<Vec<Envelope>>, ClientError> {
        let Self { session, name, rounds } = self;
        let workers = session.settings.workers;
        let mut calls = Vec::new();
        for (shard, (data, round)) in slices.into_iter().zip(rounds.iter_mut()).enumerate() {
            *round += 1;
            let seat = Some(Seat { is_last: true, ..session.seat(name, *round) });
            let copies = if combine == Combine::Gather { workers } else { 1 };
            let reply_bytes = data.encoded_len() * copies;
            let request =
                ExchangeRequest { seat, combine: combine.into(), share, data: Some(data) };
            calls.push(Outgoing { shard, request, reply_bytes });
        }
        // Every exchange has a slice for the first shard.
        let replies = session.call_shards(Some(&session.seat(name, rounds[0])), calls).await?;
        let in_full = |(_, reply): (usize, ExchangeReply)| match (combine, &reply.data[..]) {
            (Combine::Gather, [same]) => vec![same.clone(); workers],
            _ => reply.data,
        };
        Ok(replies.into_iter().map(in_full).collect())
    }
}
