//! Parameter servers that run by themselves, started by `rowferry serve`.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use rowferry_pserver::{Address, Client, Settings, Threads};

use crate::control::Heartbeat;
use crate::error::{Error, Result};
use crate::variables::{CONNECT, Environment, OWN_SERVERS, SERVER_TOKEN, TLS_CA, TOKEN};

/// Where running servers are, and how to get in.
#[derive(Clone)]
#[must_use]
pub struct Servers {
    pub(crate) addresses: Vec<String>,
    /// Empty if they have none.
    pub(crate) token: String,
    pub(crate) authority: Option<PathBuf>,
    /// The launcher has started them, and they end with the job.
    pub(crate) are_own: bool,
}

/// A token without the line break, spaces or byte-order mark that editors add to its file.
pub fn trim_token(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

impl Servers {
    /// The servers at these `host:port` addresses. Each holds one shard of every table, so all
    /// their users must list them in the same order.
    pub fn at(addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let addresses = addresses.into_iter().map(Into::into).collect();
        Self { addresses, token: String::new(), authority: None, are_own: false }
    }

    /// The servers' token. White space around it is ignored, as the servers do in their file.
    pub fn token(self, token: &str) -> Self {
        Self { token: trim_token(token).to_owned(), ..self }
    }

    /// Uses TLS, and trusts the certificates that the authority in this PEM file has signed.
    pub fn tls_ca(self, path: impl Into<PathBuf>) -> Self {
        Self { authority: Some(path.into()), ..self }
    }
}

/// For rowferry's own crates.
#[doc(hidden)]
impl Servers {
    /// The servers that the environment names, or else `fallback`.
    pub fn from_environment_or(fallback: Option<Self>) -> Result<Option<Self>> {
        let environment = Environment::REAL;
        let list: Option<String> = environment.read(CONNECT)?;
        let listed = list.map(|list| Self::at(list.split(',').map(str::trim)));
        let Some(mut servers) = listed.or(fallback) else { return Ok(None) };
        if let Some(token) = environment.read::<String>(SERVER_TOKEN)? {
            servers = servers.token(&token);
        }
        servers.authority = environment.read(TLS_CA)?.or(servers.authority);
        Ok(Some(servers))
    }

    pub(crate) fn of_launcher() -> Result<Option<Self>> {
        let Some(list) = Environment::REAL.read::<String>(OWN_SERVERS)? else { return Ok(None) };
        let token = Environment::REAL.require(TOKEN, OWN_SERVERS)?;
        Ok(Some(Self { token, are_own: true, ..Self::at(list.split(',')) }))
    }

    /// These servers, with the environment's token and authority where they have none.
    pub fn over_environment(mut self) -> Result<Self> {
        let environment = Environment::REAL;
        if self.token.is_empty() {
            self = self.token(&environment.read::<String>(SERVER_TOKEN)?.unwrap_or_default());
        }
        self.authority = self.authority.or(environment.read(TLS_CA)?);
        Ok(self)
    }

    /// A client that belongs to no job.
    pub fn client(&self, timeout: Duration, threads: &Threads) -> Result<Client> {
        self.client_with(Settings::new(None, "", timeout), threads)
    }

    pub(crate) fn client_with(&self, settings: Settings, threads: &Threads) -> Result<Client> {
        if self.addresses.is_empty() {
            return Err(Error::invalid("the list of servers is empty"));
        }
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(Error::cannot(format!("read {}", path.display())))
        };
        let authority = self.authority.as_ref().map(read).transpose()?;
        let silence = Heartbeat::from_environment()?.longest_silence();
        let settings = Settings {
            authority,
            name: name_of_process(),
            // The job's tables are free as soon as the coordinator would give up on a rank.
            lease: Some(if self.are_own { Duration::MAX } else { silence }),
            token: self.token.clone(),
            ..settings
        };
        let addresses = self.addresses.iter().cloned().map(Address::Remote).collect();
        Client::new(addresses, settings, threads.handle()).map_err(Error::from_client)
    }
}

/// Enough for another user to find this job. Arguments are left out, since they may be secret.
fn name_of_process() -> String {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let program = program.file_name().unwrap_or_default();
    let process = std::process::id();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    format!("the job of process {process} ({}) on {host}", program.display())
}

/// Leaves the token out.
impl fmt::Debug for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Servers({})", self.addresses.join(", "))
    }
}
