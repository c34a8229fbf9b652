//! How a process finds its job: who it is, and where the hub listens.

use std::fmt;
use std::sync::Arc;

use super::variables::{self, LAUNCHER, RANK, SIZE, TOKEN};
use crate::Result;
use crate::control::{Hub, Seating};

/// Which process holds the hub.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HubSite {
    Launcher,
    FirstRank,
}

impl fmt::Display for HubSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Launcher { "the launcher" } else { "rank 0" })
    }
}

/// All that a process needs to join its job.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub member: usize,
    pub workers: usize,
    pub site: HubSite,
    pub address: String,
    pub token: String,
    /// The hub, if it is in this process.
    pub hub: Option<Arc<Hub>>,
}

impl Ticket {
    pub(crate) fn from_environment() -> Result<Self> {
        let Some(address) = variables::read(LAUNCHER)? else {
            return Ok(Self::for_threads(1)?.remove(0));
        };
        Ok(Self {
            member: variables::require(RANK, LAUNCHER)?,
            workers: variables::require(SIZE, LAUNCHER)?,
            site: HubSite::Launcher,
            address,
            token: variables::require(TOKEN, LAUNCHER)?,
            hub: None,
        })
    }

    /// The tickets of a job whose ranks are all in this process.
    pub(crate) fn for_threads(workers: usize) -> Result<Vec<Self>> {
        let hub = Arc::new(Hub::on_loopback(Seating { workers, servers: 0 })?);
        Ok((0..workers).map(|member| Self::beside(hub.clone(), member, workers)).collect())
    }

    fn beside(hub: Arc<Hub>, member: usize, workers: usize) -> Self {
        let (address, token) = (hub.address().to_string(), hub.token().to_owned());
        Self { member, workers, site: HubSite::FirstRank, address, token, hub: Some(hub) }
    }
}
