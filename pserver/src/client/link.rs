//! The way to one shard: a function call, shared memory or gRPC, with a deadline and retries.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderValue;
use rowferry_timeline::{Track, span};
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Status};

use super::settings::{Address, Settings};
use crate::limits;
use crate::proto::Position;
use crate::shard::{Call, SERVICE, Shard};
use crate::transport::outbox::Outbox;
use crate::transport::{CONNECT_TIMEOUT, ClientError, endpoint, root_cause, unary};

/// The parts of one operation that may be on their way to one shard.
pub(super) const CALLS_IN_FLIGHT: usize = 4;
/// A server that answers no ping during a call is frozen. The one retry then takes as long again.
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// Over all shards. While one rank is late, every other has a call open on every shard.
const PINGS_PER_SECOND: usize = 8;
/// How long after a lost connection a call is still sent again.
const RETRY_WINDOW: Duration = Duration::from_secs(1);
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
    Remote { channel: Channel, authorization: HeaderValue },
}

impl Link {
    /// Connects on first use. Must be called inside the runtime.
    pub(super) fn new(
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
                (format!("shard {shard} at {address}"), remote(&address, shards, settings)?)
            }
        };
        let position = Position { shard: shard as u32, shards: shards as u32 };
        Ok(Self { position, name, transport, timeout: settings.timeout.saturating_add(GRACE) })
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
            Transport::Remote { .. } => 4 << 20,
        }
    }

    pub(super) fn error(&self, code: Code, why: impl std::fmt::Display) -> ClientError {
        ClientError::new(code, format!("{}: {why}", self.name))
    }

    async fn attempt<C: Call>(&self, message: &C) -> Result<C::Reply, Status> {
        let (channel, authorization) = match &self.transport {
            Transport::Local(shard) => return message.clone().answer(shard, None).await,
            Transport::Neighbour { outbox, process } => {
                return outbox.call(*process, C::METHOD, message).await;
            }
            Transport::Remote { channel, authorization } => (channel.clone(), authorization),
        };
        let path = format!("/{SERVICE}/{}", C::METHOD);
        let reply = unary::call(channel, &path, Some(authorization), message).await?;
        unary::receive_up_to(reply, limits::MESSAGE_BYTES).await?.ok_or_else(unary::ends_early)
    }

    /// Makes a call once, and leaves no trace in the timeline. Returns the status of a refusal.
    pub(super) async fn call_once<C: Call>(&self, message: &C, timeout: Duration) -> Option<Code> {
        let refusal = tokio::time::timeout(timeout, self.attempt(message)).await.ok()?.err()?;
        refusal.source().is_none().then(|| refusal.code())
    }

    /// Every call of the protocol may be repeated, so one that did not get through is.
    pub(super) async fn call<C: Call>(&self, message: C) -> Result<C::Reply, ClientError> {
        let _span = span(Track::Calls, format_args!("{} to {}", C::METHOD, self.name));
        let answer = tokio::time::timeout(self.timeout, self.call_with_retries(&message)).await;
        answer.map_err(|_| {
            let why = format!("no answer in {:.0?}; it may be frozen", self.timeout);
            self.error(Code::DeadlineExceeded, why)
        })?
    }

    async fn call_with_retries<C: Call>(&self, message: &C) -> Result<C::Reply, ClientError> {
        let mut first_loss = None;
        let mut unavailable_for = Duration::ZERO;
        loop {
            let start = Instant::now();
            let status = match self.attempt(message).await {
                Ok(reply) => return Ok(reply),
                Err(status) => status,
            };
            // Only a status made on this side, from a broken connection, has a source.
            if let Some(source) = status.source() {
                if first_loss.get_or_insert_with(Instant::now).elapsed() >= RETRY_WINDOW {
                    return Err(self.error(Code::Unavailable, unreachable(&root_cause(source))));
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

/// rustls reaches this code only as the text of an I/O error.
fn unreachable(cause: &str) -> String {
    let advice = if cause.contains("CaUsedAsEndEntity") {
        "the server's certificate is that of an authority, as `openssl req -x509` makes by default; \
         make it again with `-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:HOST` \
         (or `IP:ADDRESS`)"
    } else if cause.contains("not valid for name") || cause.contains("NotValidForName") {
        "the server's certificate must name this host; make it with `-addext \
         subjectAltName=DNS:HOST` (or `IP:ADDRESS`), or connect by a name that it has"
    } else if cause.contains("invalid peer certificate") {
        "check the dates of the server's certificate, and that --tls-ca is the authority that signed it"
    } else {
        "check that it runs, and that both sides use TLS or neither does"
    };
    format!("cannot be reached ({cause}); {advice}")
}

fn remote(address: &str, shards: usize, settings: &Settings) -> Result<Transport, ClientError> {
    let invalid = |why: String| ClientError::new(Code::InvalidArgument, why);
    let scheme = if settings.authority.is_some() { "https" } else { "http" };
    let mut endpoint = endpoint(scheme, address)?;
    if let Some(authority) = &settings.authority {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority));
        endpoint = endpoint.tls_config(tls.timeout(CONNECT_TIMEOUT)).map_err(|error| {
            invalid(format!("cannot use the TLS authority: {}", root_cause(&error)))
        })?;
    }
    let channel = endpoint
        .http2_keep_alive_interval(Duration::from_secs(shards.div_ceil(PINGS_PER_SECOND) as u64))
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_lazy();
    let mut authorization: HeaderValue = format!("Bearer {}", settings.token)
        .parse()
        .map_err(|_| invalid("the token must be printable ASCII on one line".to_owned()))?;
    authorization.set_sensitive(true);
    Ok(Transport::Remote { channel, authorization })
}
