//! Rounds of dense data, for jobs whose collectives have no other route.

use std::sync::Arc;

use futures_util::future::try_join_all;
use rowferry_serialization::Envelope;
use tokio::runtime::Handle;

use super::pending::PendingCall;
use super::session::Session;
use crate::proto::{Combine, ExchangeReply, ExchangeRequest, Seat};

/// A sequence of exchanges, one at a time. Channels run beside each other and beside the rows.
pub struct ExchangeChannel {
    pub(super) session: Arc<Session>,
    pub(super) runtime: Handle,
    pub(super) name: String,
    /// By shard.
    pub(super) rounds: Vec<u64>,
}

impl ExchangeChannel {
    /// Gives `slices[s]` to shard `s`; all workers must pass equally many. The pending call has each of
    /// those shards' replies, and must end before the channel's next exchange.
    pub fn exchange(
        &mut self,
        combine: Combine,
        share: f32,
        slices: Vec<Envelope>,
    ) -> PendingCall<Vec<Vec<Envelope>>> {
        let request = |(data, round): (Envelope, &mut u64)| {
            *round += 1;
            let seat = Some(Seat { is_last: true, ..self.session.seat(&self.name, *round) });
            ExchangeRequest { seat, combine: combine.into(), share, data: Some(data) }
        };
        let requests: Vec<_> = slices.into_iter().zip(&mut self.rounds).map(request).collect();
        let session = self.session.clone();
        let (sender, pending) = PendingCall::channel("a collective");
        self.runtime.spawn(async move {
            let calls =
                session.links.iter().zip(requests).map(|(link, request)| link.call(request));
            let replies = try_join_all(calls.collect::<Vec<_>>()).await;
            let in_full = |reply: ExchangeReply| match (combine, &reply.data[..]) {
                (Combine::Gather, [same]) => vec![same.clone(); session.settings.workers],
                _ => reply.data,
            };
            sender.send(replies.map(|replies| replies.into_iter().map(in_full).collect()));
        });
        pending
    }
}
