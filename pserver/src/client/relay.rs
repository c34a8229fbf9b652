//! The worker that makes one call to another host for all workers of its own.
//!
//! Each host has one such relay for each other host. Nothing but speed depends on who shares a call,
//! so a relay does not wait long for a late worker.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;
use tonic::Status;

use super::link::Link;
use crate::proto::{BundleReply, BundleRequest};

/// After this, the calls of the punctual workers go ahead, so that the shards can tell who is late.
const LINGER: Duration = Duration::from_millis(500);

/// One worker's part of a shared call.
#[derive(Message)]
pub(crate) struct RelayRequest {
    /// The shard that the call goes to.
    #[prost(uint32, tag = 1)]
    pub(super) entry: u32,
    /// The same from all workers, and never used again.
    #[prost(string, tag = 2)]
    pub(super) round: String,
    /// Absent from a worker that makes its calls itself.
    #[prost(message, optional, tag = 3)]
    pub(super) bundle: Option<BundleRequest>,
}

impl RelayRequest {
    pub(crate) const METHOD: &str = "Relay";
}

type Part = (BundleRequest, oneshot::Sender<Result<BundleReply, Status>>);
/// The entry and the round.
type Key = (u32, String);

#[derive(Default)]
struct Gathering {
    arrived: usize,
    parts: Vec<Part>,
}

pub(crate) struct Relay {
    links: Vec<Link>,
    workers: usize,
    gatherings: Mutex<HashMap<Key, Gathering>>,
}

impl Relay {
    pub(super) fn new(links: Vec<Link>, workers: usize) -> Self {
        Self { links, workers, gatherings: Mutex::default() }
    }

    /// Returns the replies to one worker's calls. The last worker to come makes the call for all.
    pub(crate) async fn share(&self, request: RelayRequest) -> Result<BundleReply, Status> {
        let RelayRequest { entry, round, bundle } = request;
        let key = (entry, round);
        let (sender, mut reply) = oneshot::channel();
        let has_calls = bundle.is_some();
        if let Some(parts) = self.arrive(&key, bundle.map(|bundle| (bundle, sender))) {
            self.send(entry, parts).await;
        }
        if !has_calls {
            return Ok(BundleReply::default());
        }
        let outcome = match tokio::time::timeout(LINGER, &mut reply).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let parts = self.take_parts(&key);
                self.send(entry, parts).await;
                reply.await
            }
        };
        outcome.map_err(|_| Status::cancelled("the worker that made the call gave up"))?
    }

    /// Returns the unsent parts once all workers have come.
    fn arrive(&self, key: &Key, part: Option<Part>) -> Option<Vec<Part>> {
        let mut gatherings = self.gatherings.lock();
        let gathering = gatherings.entry(key.clone()).or_default();
        gathering.arrived += 1;
        gathering.parts.extend(part);
        if gathering.arrived < self.workers {
            return None;
        }
        Some(gatherings.remove(key)?.parts)
    }

    fn take_parts(&self, key: &Key) -> Vec<Part> {
        let mut gatherings = self.gatherings.lock();
        gatherings.get_mut(key).map(|it| std::mem::take(&mut it.parts)).unwrap_or_default()
    }

    async fn send(&self, entry: u32, parts: Vec<Part>) {
        if parts.is_empty() {
            return;
        }
        let mut joined = BundleRequest::default();
        let mut senders = Vec::new();
        for (bundle, sender) in parts {
            senders.push((bundle.calls.len(), sender));
            joined.calls.extend(bundle.calls);
            joined.reply_bytes += bundle.reply_bytes;
        }
        let outcome = self.links[entry as usize].call(joined).await;
        let mut outcome = outcome.map(|reply| reply.replies.into_iter());
        for (calls, sender) in senders {
            // That worker may have given up, when another host refused.
            let _ = sender.send(match &mut outcome {
                Ok(replies) => Ok(BundleReply { replies: replies.take(calls).collect() }),
                Err(error) => Err(error.clone().into()),
            });
        }
    }
}
