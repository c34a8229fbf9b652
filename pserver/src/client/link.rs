//! The way to one shard: a function call, shared memory or gRPC, with a deadline and retries.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rowferry_timeline::{Track, span};
use tonic::{Code, Status};

use super::failover::Failover;
use super::remote::{Dialling, Remote, reason, unreachable};
use super::settings::{Address, Settings};
use crate::limits;
use crate::proto::Position;
use crate::replica::{Replicated, Route, partner_of};
use crate::shard::Shard;
use crate::transport::outbox::Outbox;
use crate::transport::{ClientError, unary};

/// The parts of one operation that may be on their way to one shard.
pub(super) const CALLS_IN_FLIGHT: usize = 4;
/// How long after a lost connection a call is still sent again.
pub(super) const RETRY_WINDOW: Duration = Duration::from_secs(1);
/// The same after a proxy or a server has said that it is unavailable just now.
const UNAVAILABLE_WINDOW: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The server's own deadline names the missing ranks, so it gets to expire first.
pub(super) const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Link {
    pub position: Position,
    /// Such as `shard 1 at 127.0.0.1:7164`.
    name: String,
    transport: Transport,
    timeout: Duration,
}

#[derive(Clone)]
enum Transport {
    Local(Arc<Shard>),
    Neighbour { outbox: Arc<Outbox>, process: usize },
    Remote(Remote, Option<Route>),
    Replicas(Arc<Failover>),
}

impl Link {
    /// They connect on first use. Must be called inside the runtime.
    pub(super) fn to_all(
        addresses: Vec<Address>,
        settings: &Settings,
    ) -> Result<Vec<Self>, ClientError> {
        let shards = addresses.len();
        let Some(replication) = &settings.replication else {
            let link = |(shard, address)| Link::new(shard, shards, address, settings);
            return addresses.into_iter().enumerate().map(link).collect();
        };
        let remote =
            |address| if let Address::Remote(address) = address { address } else { String::new() };
        let addresses: Vec<String> = addresses.into_iter().map(remote).collect();
        let link = |(shard, partner): (usize, usize)| {
            let pair = [&addresses[shard], &addresses[partner]];
            Ok(Self {
                position: Position { shard: shard as u32, shards: shards as u32 },
                name: format!("shard {shard}"),
                transport: Transport::Replicas(Arc::new(Failover::new(
                    shard,
                    pair,
                    replication,
                    settings,
                )?)),
                timeout: settings.timeout.saturating_add(GRACE),
            })
        };
        partner_of(&addresses).into_iter().enumerate().map(link).collect()
    }

    fn new(
        shard: usize,
        shards: usize,
        address: Address,
        settings: &Settings,
    ) -> Result<Self, ClientError> {
        let neighbour = settings.neighbours.as_ref().and_then(|neighbours| {
            let process = *neighbours.holders.get(&(shard as u32))?;
            Some(Transport::Neighbour { outbox: neighbours.outbox.clone(), process })
        });
        let (name, transport) = match (address, neighbour) {
            (Address::Local(local), _) => (format!("shard {shard}"), Transport::Local(local)),
            (Address::Remote(_), Some(neighbour)) => (format!("shard {shard}"), neighbour),
            (Address::Remote(address), None) => {
                let dialling =
                    Dialling::new(&settings.token, settings.authority.as_deref(), shards);
                let remote = Remote::new(&address, &dialling)?;
                (format!("shard {shard} at {address}"), Transport::Remote(remote, None))
            }
        };
        let position = Position { shard: shard as u32, shards: shards as u32 };
        Ok(Self { position, name, transport, timeout: settings.timeout.saturating_add(GRACE) })
    }

    /// The way to the replica at `position` that this link's server holds as its second.
    pub(super) fn to_second(&self, position: Position) -> Self {
        let transport = match &self.transport {
            Transport::Remote(remote, _) => {
                Transport::Remote(remote.clone(), Some(Route { replica: 1, duty: None }))
            }
            other => other.clone(),
        };
        let name = format!("the copy of shard {} beside {}", position.shard, self.name);
        Self { position, name, transport, ..*self }
    }

    pub(super) fn failover(&self) -> Option<&Arc<Failover>> {
        if let Transport::Replicas(failover) = &self.transport { Some(failover) } else { None }
    }

    /// The way to the same shard for a round in lockstep.
    pub(super) fn through(&self, outbox: &Arc<Outbox>) -> Self {
        let transport = match &self.transport {
            Transport::Local(shard) => Transport::Local(shard.clone()),
            _ => Transport::Neighbour {
                outbox: outbox.clone(),
                process: self.position.shard as usize,
            },
        };
        Self { name: format!("shard {}", self.position.shard), transport, ..*self }
    }

    /// The shard, if it is in this process.
    pub(super) fn local(&self) -> Option<&Arc<Shard>> {
        if let Transport::Local(shard) = &self.transport { Some(shard) } else { None }
    }

    /// How many bytes of rows go in one message.
    pub(super) fn part_bytes(&self) -> usize {
        match self.transport {
            Transport::Local(_) | Transport::Neighbour { .. } => limits::MESSAGE_BYTES / 2,
            #[cfg(test)]
            Transport::Replicas(_) => crate::replica::simulation::PART_BYTES,
            _ => 4 << 20,
        }
    }

    pub(super) fn error(&self, code: Code, why: impl std::fmt::Display) -> ClientError {
        ClientError::new(code, format!("{}: {why}", self.name))
    }

    async fn attempt<C: Replicated>(&self, message: &C) -> Result<C::Reply, Status> {
        match &self.transport {
            Transport::Local(shard) => message.clone().answer(shard, None).await,
            Transport::Neighbour { outbox, process } => {
                outbox.call(*process, C::METHOD, message).await
            }
            Transport::Remote(remote, route) => remote.call(*route, message).await,
            Transport::Replicas(failover) => failover.attempt(failover.place(), message).await,
        }
    }

    /// Makes a call once, and leaves no trace in the timeline. Returns the status of a refusal.
    pub(super) async fn call_once<C: Replicated>(
        &self,
        message: &C,
        timeout: Duration,
    ) -> Option<Code> {
        let refusal = tokio::time::timeout(timeout, self.attempt(message)).await.ok()?.err()?;
        refusal.source().is_none().then(|| refusal.code())
    }

    /// Every call of the protocol may be repeated, so one that did not get through is.
    pub(super) async fn call<C: Replicated>(&self, message: C) -> Result<C::Reply, ClientError> {
        let _span = span(Track::Calls, format_args!("{} to {}", C::METHOD, self.name));
        let answer = tokio::time::timeout(self.timeout, self.call_with_retries(&message)).await;
        answer.map_err(|_| {
            let why = format!("no answer in {:.0?}; it may be frozen", self.timeout);
            self.error(Code::DeadlineExceeded, why)
        })?
    }

    async fn call_with_retries<C: Replicated>(&self, message: &C) -> Result<C::Reply, ClientError> {
        if let Some(failover) = self.failover() {
            return failover.call(message).await;
        }
        let mut first_loss = None;
        let mut unavailable_for = Duration::ZERO;
        loop {
            let start = Instant::now();
            let status = match self.attempt(message).await {
                Ok(reply) => return Ok(reply),
                Err(status) => status,
            };
            // Only a status made on this side, from a broken connection, has a source.
            if status.source().is_some() {
                if first_loss.get_or_insert_with(Instant::now).elapsed() >= RETRY_WINDOW {
                    return Err(self.error(Code::Unavailable, unreachable(&reason(&status))));
                }
            } else if status.code() != Code::Unavailable || unavailable_for >= UNAVAILABLE_WINDOW {
                return Err(self.error(status.code(), status.message()));
            } else if start.elapsed() < RETRY_WINDOW
                && !status.metadata().contains_key(unary::RETRY_AFTER)
            {
                // Neither a busy server counts, nor a proxy that tires of waiting for a slow rank.
                unavailable_for += start.elapsed() + RETRY_PAUSE;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
