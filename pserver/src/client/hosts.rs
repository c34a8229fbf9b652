//! One call to each shard, with those for another host in one bundle.

use futures_util::future::{try_join, try_join_all};
use prost::Message;
use rowferry_timeline::{Track, span};
use tonic::{Code, Status};

use super::link::GRACE;
use super::relay::RelayRequest;
use super::session::Session;
use crate::limits;
use crate::proto::{BundleReply, BundleRequest, BundledCall, Seat};
use crate::replica::Replicated;
use crate::shard::Call;
use crate::transport::ClientError;

type Result<T> = std::result::Result<T, ClientError>;
/// Each with the number of its shard.
type Replies<C> = Vec<(usize, <C as Call>::Reply)>;

/// Between two hosts, both ways together. With more, one thread's copies take longer than the calls
/// that they save.
const MOST_BUNDLED_BYTES: usize = 4 << 20;

/// These tell of the server or of the round, and not of one call.
const FINAL: [Code; 3] = [Code::Unavailable, Code::DeadlineExceeded, Code::Aborted];

pub(super) struct Outgoing<C> {
    pub shard: usize,
    pub request: C,
    /// Of the values that it will get back, as f32.
    pub reply_bytes: usize,
}

impl Session {
    /// Makes `calls`, to distinct shards, and returns the replies in the order of the shards. With a
    /// `seat`, all workers make such calls, and those of a host share them.
    pub(super) async fn call_shards<C: Replicated>(
        &self,
        seat: Option<&Seat>,
        calls: Vec<Outgoing<C>>,
    ) -> Result<Replies<C>> {
        let mut direct = Vec::new();
        let mut by_host: Vec<Vec<_>> = self.settings.hosts.iter().map(|_| Vec::new()).collect();
        for call in calls {
            match self.host_of[call.shard] {
                Some(host) => by_host[host].push(call),
                None => direct.push(call),
            }
        }
        let hosts = by_host.into_iter().enumerate().filter(|(_, calls)| !calls.is_empty());
        let bundled: Vec<_> =
            hosts.map(|(host, calls)| self.call_host(host, seat, calls)).collect();
        let (bundled, mut replies) =
            try_join(try_join_all(bundled), self.call_each(direct)).await?;
        replies.extend(bundled.into_iter().flatten());
        replies.sort_unstable_by_key(|&(shard, _)| shard);
        Ok(replies)
    }

    async fn call_each<C: Replicated>(&self, calls: Vec<Outgoing<C>>) -> Result<Replies<C>> {
        let call = async |Outgoing { shard, request, .. }| {
            Ok((shard, self.links[shard].call::<C>(request).await?))
        };
        try_join_all(calls.into_iter().map(call).collect::<Vec<_>>()).await
    }

    async fn call_host<C: Replicated>(
        &self,
        host: usize,
        seat: Option<&Seat>,
        calls: Vec<Outgoing<C>>,
    ) -> Result<Replies<C>> {
        let shards = &self.settings.hosts[host];
        let workers = self.settings.neighbours.as_ref().map_or(1, |it| it.workers);
        let seat = seat.filter(|_| workers > 1);
        if seat.is_none() && calls.len() == 1 {
            return self.call_each(calls).await;
        }
        let outcome = match (seat, bundle_of(&calls, workers)) {
            (Some(seat), bundle) => {
                let has_bundle = bundle.is_some();
                let entry = shards[self.settings.host % shards.len()] as u32;
                let request = RelayRequest {
                    entry,
                    round: format!("{} {} {}", C::METHOD, seat.round, seat.optimizer),
                    bundle,
                };
                let relaying = self.relay_call(host % workers, request);
                if !has_bundle {
                    let told = async { Ok(relaying.await) };
                    return Ok(try_join(told, self.call_each(calls)).await?.1);
                }
                let _span =
                    span(Track::Calls, format_args!("{} in a bundle to shard {entry}", C::METHOD));
                relaying.await
            }
            (None, Some(bundle)) => {
                let entry = shards[self.settings.worker % shards.len()];
                self.links[entry].call(bundle).await.map_err(Status::from)
            }
            (None, None) => return self.call_each(calls).await,
        };
        match outcome {
            Ok(reply) => self.unbundle(&calls, reply),
            Err(status) if FINAL.contains(&status.code()) => {
                Err(ClientError::new(status.code(), status.message()))
            }
            // Any call may be repeated, and by itself each gets its own answer.
            Err(_) => self.call_each(calls).await,
        }
    }

    async fn relay_call(
        &self,
        relay: usize,
        request: RelayRequest,
    ) -> std::result::Result<BundleReply, Status> {
        let Some(neighbours) = self.settings.neighbours.as_ref().filter(|it| it.own != relay)
        else {
            return self.relay.share(request).await;
        };
        // The relay's own deadline expires first.
        let timeout = self.settings.timeout.saturating_add(2 * GRACE);
        let call = neighbours.outbox.call(relay, RelayRequest::METHOD, &request);
        tokio::time::timeout(timeout, call).await.map_err(|_| {
            Status::deadline_exceeded(format!(
                "local rank {relay}, which relays calls to shard {}, gave no answer in {timeout:.0?}; it may be frozen",
                request.entry
            ))
        })?
    }

    fn unbundle<C: Replicated>(
        &self,
        calls: &[Outgoing<C>],
        reply: BundleReply,
    ) -> Result<Replies<C>> {
        let mut replies = reply.replies.into_iter();
        let decode = |&Outgoing { shard, .. }: &Outgoing<C>| {
            let reply = replies.next().and_then(|reply| C::Reply::decode(reply).ok());
            let garbled = || self.links[shard].error(Code::Internal, "its bundle lacks a reply");
            Ok((shard, reply.ok_or_else(garbled)?))
        };
        calls.iter().map(decode).collect()
    }
}

/// One worker's calls as a bundle, unless those of all `workers` would be too much for one.
fn bundle_of<C: Replicated>(calls: &[Outgoing<C>], workers: usize) -> Option<BundleRequest> {
    let reply_bytes: usize = calls.iter().map(|call| call.reply_bytes).sum();
    let request_bytes: usize = calls.iter().map(|call| call.request.encoded_len()).sum();
    if (request_bytes + reply_bytes) * workers > MOST_BUNDLED_BYTES
        || calls.len() * workers > limits::BUNDLED_CALLS
    {
        return None;
    }
    let bundled = |call: &Outgoing<C>| BundledCall {
        shard: call.shard as u32,
        method: C::METHOD.to_owned(),
        request: call.request.encode_to_vec().into(),
    };
    Some(BundleRequest {
        calls: calls.iter().map(bundled).collect(),
        reply_bytes: reply_bytes as u64,
    })
}
