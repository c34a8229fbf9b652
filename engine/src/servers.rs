//! Parameter servers that run by themselves, started by `rowferry serve`.

use std::fmt;
use std::path::PathBuf;

use rowferry_cluster::{RunningServers, trim_token};

/// Where running servers are, and how to get in.
#[derive(Clone)]
#[must_use]
pub struct Servers(pub(crate) RunningServers);

impl Servers {
    /// The servers at these `host:port` addresses. Each holds one shard of every table, so all
    /// their users must list them in the same order.
    pub fn at(addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let addresses = addresses.into_iter().map(Into::into).collect();
        Self(RunningServers { addresses, ..RunningServers::default() })
    }

    /// The servers' token. White space around it is ignored, as the servers do in their file.
    pub fn token(self, token: &str) -> Self {
        Self(RunningServers { token: trim_token(token).to_owned(), ..self.0 })
    }

    /// Uses TLS, and trusts the certificates that the authority in this PEM file has signed.
    pub fn tls_ca(self, path: impl Into<PathBuf>) -> Self {
        Self(RunningServers { authority: Some(path.into()), ..self.0 })
    }
}

impl fmt::Debug for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
