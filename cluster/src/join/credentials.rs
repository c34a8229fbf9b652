//! How a process finds its job: who it is, and where the coordinator listens.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::local_socket;
use crate::control::{Coordinator, JobSize, Login};
use crate::error::{Error, Result};
use crate::host::{MpiState, network};
use crate::launcher::{Launcher, Placement};
use crate::variables::{Environment, LAUNCHER, RENDEZVOUS, TOKEN};

/// Holds an address and a token.
const INVITATION_BYTES: usize = 1 << 10;

/// All that a process needs to join its job.
#[derive(Clone)]
pub struct Credentials {
    pub(super) login: Login,
    /// The coordinator, if it is in this process.
    pub(super) coordinator: Option<Arc<Coordinator>>,
}

impl Credentials {
    /// Those of each rank of a job whose ranks are all in this process.
    pub fn for_threads(workers: usize) -> Result<Vec<Self>> {
        let mut all = vec![Self::for_first_rank(workers, true)?; workers];
        for (rank, credentials) in all.iter_mut().enumerate() {
            credentials.login.participant = rank;
        }
        Ok(all)
    }

    /// Finds the coordinator by the first means that the environment offers. That may start MPI.
    pub(super) fn find(
        placement: &Placement,
        mpi: MpiState,
        timeout: Duration,
    ) -> Result<(Self, MpiState)> {
        let environment = Environment::REAL;
        if let Some(address) = environment.read(LAUNCHER)? {
            let token = environment.require(TOKEN, LAUNCHER)?;
            let mut credentials = Self::remote(placement.rank, placement.size, address, token);
            credentials.login.is_supervised = true;
            return Ok((credentials, mpi));
        }
        if let Some(address) = environment.read(RENDEZVOUS)? {
            let token = environment.require(TOKEN, RENDEZVOUS)?;
            return Ok((Self::at_rendezvous(placement, address, token)?, mpi));
        }
        match mpi.describe() {
            // A site's MPI may not suit srun's plug-in, so it is not started without need.
            Ok(_) if placement.launcher != Launcher::Srun || !placement.is_one_host => {
                Self::through_mpi(placement, mpi, timeout)
            }
            Err(why) if !placement.is_one_host => Err(Error::invalid(format!(
                "the {} ranks from {} cannot find each other without MPI ({why}); give each the \
                 same {RENDEZVOUS}=HOST:PORT, on rank 0's host, and the same secret {TOKEN}",
                placement.size, placement.launcher
            ))),
            _ => Ok((Self::through_local_socket(placement, timeout)?, mpi)),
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
            return Ok(Self::remote(placement.rank, placement.size, address, token));
        }
        // Many systems resolve their own name to loopback, where no other host could call.
        let is_host_name =
            address.parse::<SocketAddr>().is_err() && !address.starts_with("localhost:");
        if is_host_name && resolved.ip().is_loopback() && !placement.is_one_host {
            resolved.set_ip(Ipv4Addr::UNSPECIFIED.into());
        }
        let mut credentials = Self::start_coordinator(resolved, placement.size, token)?;
        credentials.login.address = address;
        Ok(credentials)
    }

    fn through_mpi(
        placement: &Placement,
        mpi: MpiState,
        timeout: Duration,
    ) -> Result<(Self, MpiState)> {
        let (name, mut mpi) = mpi.start(placement, timeout)?;
        let Placement { rank, size, is_one_host, .. } = *placement;
        let own = if rank == 0 { Some(Self::for_first_rank(size, is_one_host)?) } else { None };
        let mut invitation = own.as_ref().map(Self::invitation).unwrap_or_default().into_bytes();
        invitation.resize(INVITATION_BYTES, b' ');
        mpi.announce(&mut invitation).map_err(Error::from_collective)?;
        let invited = || Self::invited(rank, size, &String::from_utf8_lossy(&invitation));
        Ok((own.unwrap_or_else(invited), MpiState::Running(name, mpi)))
    }

    fn through_local_socket(placement: &Placement, timeout: Duration) -> Result<Self> {
        let Placement { rank, size, is_one_host, ref job, .. } = *placement;
        if rank > 0 {
            let what =
                format!("find rank 0 on this host (if it runs, set {RENDEZVOUS} and {TOKEN})");
            let invitation = local_socket::fetch(job, timeout).map_err(Error::cannot(what))?;
            return Ok(Self::invited(rank, size, &invitation));
        }
        let own = Self::for_first_rank(size, is_one_host)?;
        if let Some(coordinator) = own.coordinator.as_ref().filter(|_| size > 1) {
            local_socket::offer(job, own.invitation(), size - 1, coordinator)
                .map_err(Error::cannot("wait for the other ranks"))?;
        }
        Ok(own)
    }

    /// Starts the coordinator of a job of `size` in this process, which becomes rank 0.
    pub fn for_first_rank(size: usize, is_one_host: bool) -> Result<Self> {
        let interface: IpAddr = match is_one_host {
            true => Ipv4Addr::LOCALHOST.into(),
            false => network::outward_interface()?.address,
        };
        Self::start_coordinator((interface, 0).into(), size, Coordinator::new_token()?)
    }

    fn start_coordinator(at: SocketAddr, workers: usize, token: String) -> Result<Self> {
        let listener =
            TcpListener::bind(at).map_err(Error::cannot(format!("listen on {at} as rank 0")))?;
        let size = JobSize { workers, servers: 0 };
        let coordinator = Arc::new(Coordinator::start(listener, size, token.clone())?);
        let address = coordinator.address.to_string();
        Ok(Self { coordinator: Some(coordinator), ..Self::remote(0, workers, address, token) })
    }

    /// What the other ranks need from rank 0 for [`invited`](Self::invited).
    pub fn invitation(&self) -> String {
        format!("{} {}", self.login.address, self.login.token)
    }

    /// Those of a rank that has got rank 0's invitation.
    pub fn invited(rank: usize, size: usize, invitation: &str) -> Self {
        let (address, token) = invitation.trim().split_once(' ').unwrap_or_default();
        Self::remote(rank, size, address.to_owned(), token.to_owned())
    }

    fn remote(participant: usize, workers: usize, address: String, token: String) -> Self {
        let login = Login { participant, workers, is_supervised: false, address, token };
        Self { login, coordinator: None }
    }
}
