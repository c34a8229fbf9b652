//! One server, over gRPC.

use std::error::Error;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Status};

use crate::limits;
use crate::replica::{ROUTE, Replicated, Route};
use crate::shard::SERVICE;
use crate::transport::{CONNECT_TIMEOUT, ClientError, endpoint, root_cause, unary};

/// A server that answers no ping during a call is frozen. The one retry then takes as long again.
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// Over all shards. While one rank is late, every other has a call open on every shard.
const PINGS_PER_SECOND: usize = 8;

/// How to get in, and when to give up.
pub(crate) struct Dialling<'a> {
    token: &'a str,
    authority: Option<&'a [u8]>,
    ping_interval: Duration,
    ping_timeout: Duration,
}

impl<'a> Dialling<'a> {
    pub(super) fn new(token: &'a str, authority: Option<&'a [u8]>, shards: usize) -> Self {
        let ping_interval = Duration::from_secs(shards.div_ceil(PINGS_PER_SECOND) as u64);
        Self { token, authority, ping_interval, ping_timeout: PING_TIMEOUT }
    }

    /// For a replica, whose silence has to be found in about this time however many there are.
    pub(crate) fn with_patience(
        token: &'a str,
        authority: Option<&'a [u8]>,
        patience: Duration,
    ) -> Self {
        Self { token, authority, ping_interval: patience / 5, ping_timeout: patience }
    }
}

#[derive(Clone)]
pub(crate) struct Remote {
    channel: Channel,
    authorization: HeaderValue,
    #[cfg(test)]
    simulated: Option<crate::replica::simulation::Wire>,
}

impl Remote {
    /// Connects on first use. Must be called inside the runtime.
    pub(crate) fn new(address: &str, dialling: &Dialling<'_>) -> Result<Self, ClientError> {
        let invalid = |why: String| ClientError::new(Code::InvalidArgument, why);
        let scheme = if dialling.authority.is_some() { "https" } else { "http" };
        let mut endpoint = endpoint(scheme, address)?;
        if let Some(authority) = dialling.authority {
            let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority));
            endpoint = endpoint.tls_config(tls.timeout(CONNECT_TIMEOUT)).map_err(|error| {
                invalid(format!("cannot use the TLS authority: {}", root_cause(&error)))
            })?;
        }
        let channel = endpoint
            .http2_keep_alive_interval(dialling.ping_interval)
            .keep_alive_timeout(dialling.ping_timeout)
            .connect_lazy();
        let mut authorization: HeaderValue = format!("Bearer {}", dialling.token)
            .parse()
            .map_err(|_| invalid("the token must be printable ASCII on one line".to_owned()))?;
        authorization.set_sensitive(true);
        Ok(Self {
            channel,
            authorization,
            #[cfg(test)]
            simulated: crate::replica::simulation::Wire::to(address),
        })
    }

    pub(crate) async fn call<C: Replicated>(
        &self,
        route: Option<Route>,
        message: &C,
    ) -> Result<C::Reply, Status> {
        #[cfg(test)]
        if let Some(wire) = &self.simulated {
            return wire.call(route.unwrap_or_default(), message.clone()).await;
        }
        let mut headers = HeaderMap::new();
        headers.insert(header::AUTHORIZATION, self.authorization.clone());
        headers.extend(route.map(|route| (HeaderName::from_static(ROUTE), route.header())));
        let path = format!("/{SERVICE}/{}", C::METHOD);
        let reply = unary::call(self.channel.clone(), &path, headers, message).await?;
        unary::receive_up_to(reply, limits::MESSAGE_BYTES).await?.ok_or_else(unary::ends_early)
    }
}

/// In a few words, why a call has failed.
pub(crate) fn reason(status: &Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), root_cause)
}

/// rustls reaches this code only as the text of an I/O error.
pub(super) fn unreachable(cause: &str) -> String {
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
