//! How a process finds its job: who it is, and where the hub listens.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::launcher::{Launcher, Placement};
use super::mpi::MpiState;
use super::variables::{Environment, LAUNCHER, RENDEZVOUS, TOKEN};
use super::{handout, network};
use crate::control::{Hub, Seating};
use crate::{Error, Result};

/// Holds an address and a token.
const INVITATION_BYTES: usize = 1 << 10;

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
    /// The tickets of a job whose ranks are all in this process.
    pub(crate) fn for_threads(workers: usize) -> Result<Vec<Self>> {
        let first = Self::hosting((Ipv4Addr::LOCALHOST, 0).into(), workers, Hub::new_token()?)?;
        Ok((0..workers).map(|member| Self { member, ..first.clone() }).collect())
    }

    /// Finds the hub by the first means that the environment offers. That may start MPI.
    pub(super) fn find(
        placement: &Placement,
        mpi: MpiState,
        timeout: Duration,
    ) -> Result<(Self, MpiState)> {
        let environment = Environment::REAL;
        if let Some(address) = environment.read(LAUNCHER)? {
            let guest =
                Self::guest(placement.place(), address, environment.require(TOKEN, LAUNCHER)?);
            return Ok((Self { site: HubSite::Launcher, ..guest }, mpi));
        }
        if let Some(address) = environment.read(RENDEZVOUS)? {
            let token = environment.require(TOKEN, RENDEZVOUS)?;
            return Ok((Self::at_rendezvous(placement, address, token)?, mpi));
        }
        match mpi.describe() {
            // A site's MPI may not suit srun's plug-in, so it is not started without need.
            Ok(_) if placement.launcher == Launcher::Srun && placement.is_one_host => {
                Ok((Self::through_handout(placement, timeout)?, mpi))
            }
            Ok(_) => Self::through_mpi(placement, mpi, timeout),
            Err(_) if placement.is_one_host => {
                Ok((Self::through_handout(placement, timeout)?, mpi))
            }
            Err(why) => Err(Error::invalid(format!(
                "the {} ranks from {} cannot find each other without MPI ({why}); give each the \
                 same {RENDEZVOUS}=HOST:PORT, on rank 0's host, and the same secret {TOKEN}",
                placement.size, placement.launcher
            ))),
        }
    }

    fn at_rendezvous(placement: &Placement, address: String, token: String) -> Result<Self> {
        let resolved = address.to_socket_addrs().ok().and_then(|mut found| found.next());
        let mut resolved = resolved.ok_or_else(|| {
            Error::invalid(format!(
                "{RENDEZVOUS} is {address:?}, which is not the HOST:PORT of a known host"
            ))
        })?;
        if placement.rank > 0 {
            return Ok(Self::guest(placement.place(), address, token));
        }
        // Many systems resolve their own name to loopback, where no other host could call.
        let is_host_name =
            address.parse::<SocketAddr>().is_err() && !address.starts_with("localhost:");
        if is_host_name && resolved.ip().is_loopback() && !placement.is_one_host {
            resolved.set_ip(Ipv4Addr::UNSPECIFIED.into());
        }
        Ok(Self { address, ..Self::hosting(resolved, placement.size, token)? })
    }

    fn through_mpi(
        placement: &Placement,
        mpi: MpiState,
        timeout: Duration,
    ) -> Result<(Self, MpiState)> {
        let (name, mut mpi) = mpi.start(placement, timeout)?;
        let own = (placement.rank == 0)
            .then(|| Self::hosting_for(placement.size, placement.is_one_host))
            .transpose()?;
        let mut invitation = own.as_ref().map(Self::invitation).unwrap_or_default().into_bytes();
        invitation.resize(INVITATION_BYTES, b' ');
        mpi.announce(&mut invitation).map_err(Error::from_collective)?;
        let ticket = own.unwrap_or_else(|| {
            Self::invited(placement.place(), &String::from_utf8_lossy(&invitation))
        });
        Ok((ticket, MpiState::Running(name, mpi)))
    }

    fn through_handout(placement: &Placement, timeout: Duration) -> Result<Self> {
        if placement.rank > 0 {
            let invitation = handout::collect(&placement.job, timeout);
            let advice =
                format!("find rank 0 on this host (if it runs, set {RENDEZVOUS} and {TOKEN})");
            return Ok(Self::invited(
                placement.place(),
                &invitation.map_err(Error::cannot(advice))?,
            ));
        }
        let own = Self::hosting_for(placement.size, placement.is_one_host)?;
        if let Some(hub) = own.hub.as_ref().filter(|_| placement.size > 1) {
            handout::offer(&placement.job, own.invitation(), placement.size - 1, hub)
                .map_err(Error::cannot("wait for the other ranks"))?;
        }
        Ok(own)
    }

    pub(crate) fn hosting_for(size: usize, is_one_host: bool) -> Result<Self> {
        let interface: IpAddr = match is_one_host {
            true => Ipv4Addr::LOCALHOST.into(),
            false => network::outward_interface()?.address,
        };
        Self::hosting((interface, 0).into(), size, Hub::new_token()?)
    }

    /// Rank 0's ticket, with the hub that it starts.
    fn hosting(at: SocketAddr, workers: usize, token: String) -> Result<Self> {
        let listener =
            TcpListener::bind(at).map_err(Error::cannot(format!("listen on {at} as rank 0")))?;
        let hub = Hub::start(listener, Seating { workers, servers: 0 }, token.clone())?;
        let (address, hub) = (hub.address().to_string(), Some(Arc::new(hub)));
        Ok(Self { member: 0, workers, site: HubSite::FirstRank, address, token, hub })
    }

    pub(crate) fn invitation(&self) -> String {
        format!("{} {}", self.address, self.token)
    }

    pub(crate) fn invited(place: (usize, usize), invitation: &str) -> Self {
        let (address, token) = invitation.trim().split_once(' ').unwrap_or_default();
        Self::guest(place, address.to_owned(), token.to_owned())
    }

    fn guest((member, workers): (usize, usize), address: String, token: String) -> Self {
        Self { member, workers, site: HubSite::FirstRank, address, token, hub: None }
    }
}
