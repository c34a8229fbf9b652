//! The choice of a route for dense gradients: a pure function of what all ranks found.

use std::collections::HashSet;

use crate::collective::Collective;
use crate::error::{Error, Result};
use crate::host::HostInfo;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    SharedMemory,
    Mpi,
    TwoLevel,
    Fallback,
}

impl Route {
    pub(crate) fn uses_mpi(self) -> bool {
        matches!(self, Self::Mpi | Self::TwoLevel)
    }
}

pub(super) fn count_hosts(infos: &[HostInfo]) -> usize {
    infos.iter().map(|info| &info.machine).collect::<HashSet<_>>().len()
}

/// The route, and a clause that says why.
pub(super) fn choose(infos: &[HostInfo]) -> Result<(Route, String)> {
    let requested = infos[0].requested;
    if let Some(other) = infos.iter().position(|info| info.requested != requested) {
        let theirs = infos[other].requested;
        return Err(Error::invalid(format!(
            "rank 0 asks for the collective `{requested}`, but rank {other} for `{theirs}`; give all ranks the same"
        )));
    }
    let lacking = |what: &str, why: fn(&HostInfo) -> Option<&String>| {
        let mut ranks = infos.iter().enumerate();
        ranks.find_map(|(rank, info)| {
            Some(format!("rank {rank} on {} has no {what}: {}", info.host, why(info)?))
        })
    };
    let no_mpi = lacking("MPI", |info| info.no_mpi.as_ref());
    let no_mailbox = lacking("shared memory", |info| info.no_shared_memory.as_ref());
    let hosts = count_hosts(infos);
    let domains = infos.iter().map(HostInfo::memory_domain).collect::<HashSet<_>>().len();
    let has_levels = 1 < domains && domains < infos.len() && no_mailbox.is_none();
    let mpi_route = if has_levels { Route::TwoLevel } else { Route::Mpi };
    let no_shm = if hosts > 1 {
        Some(format!("the ranks are on {hosts} hosts"))
    } else if domains > 1 {
        Some("the ranks are of different users, or in different namespaces".to_owned())
    } else {
        no_mailbox
    };

    let asked = format!("`{requested}` was asked for");
    match (requested, no_shm, no_mpi) {
        (Collective::Shm, Some(why), _) | (Collective::Mpi, _, Some(why)) => {
            Err(Error::invalid(format!(
                "{asked}, but {why}; with the collective `auto`, rowferry finds a route that works"
            )))
        }
        (Collective::Shm, None, _) => Ok((Route::SharedMemory, asked)),
        (Collective::Mpi, _, None) => Ok((mpi_route, asked)),
        (Collective::Pserver, ..) => Ok((Route::Fallback, asked)),
        (Collective::Auto | Collective::Nccl, None, _) => {
            Ok((Route::SharedMemory, "all ranks are on one host".to_owned()))
        }
        (Collective::Auto | Collective::Nccl, Some(why), None) => Ok((mpi_route, why)),
        (Collective::Auto | Collective::Nccl, Some(first), Some(second)) => {
            Ok((Route::Fallback, format!("{first}, and {second}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One rank for each letter, on the host of that name. A capital letter has MPI.
    fn infos(hosts: &str, requested: Collective) -> Vec<HostInfo> {
        let info = |host: char| HostInfo {
            host: host.to_lowercase().collect(),
            machine: host.to_lowercase().collect(),
            no_mpi: host.is_lowercase().then(|| "not installed".to_owned()),
            requested,
            ..HostInfo::default()
        };
        hosts.chars().map(info).collect()
    }

    #[test]
    fn auto_takes_the_best_route_that_every_rank_has() {
        let cases = [
            ("a", Route::SharedMemory),
            ("AAA", Route::SharedMemory),
            ("AB", Route::Mpi),
            ("ABAB", Route::TwoLevel),
            ("AAB", Route::TwoLevel),
            ("AABb", Route::Fallback),
        ];
        for (hosts, route) in cases {
            assert_eq!(choose(&infos(hosts, Collective::Auto)).unwrap().0, route, "{hosts}");
        }
        let (_, why) = choose(&infos("AABb", Collective::Auto)).unwrap();
        assert_eq!(why, "the ranks are on 2 hosts, and rank 3 on b has no MPI: not installed");

        let mut containers = infos("AA", Collective::Auto);
        containers[1].container = "another".to_owned();
        assert_eq!((choose(&containers).unwrap().0, count_hosts(&containers)), (Route::Mpi, 1));

        let mut restricted = infos("aa", Collective::Auto);
        restricted[1].no_shared_memory = Some("forbidden".to_owned());
        assert_eq!(choose(&restricted).unwrap().0, Route::Fallback);
    }

    #[test]
    fn a_route_that_was_asked_for_never_falls_back() {
        let refusal = |infos: Vec<HostInfo>| choose(&infos).unwrap_err().to_string();
        assert!(refusal(infos("AB", Collective::Shm)).contains("on 2 hosts"));
        assert!(refusal(infos("Aa", Collective::Mpi)).contains("rank 1 on a has no MPI"));
        let mixed = [infos("A", Collective::Mpi), infos("A", Collective::Shm)].concat();
        assert!(refusal(mixed).contains("`mpi`, but rank 1 for `shm`"));
        assert_eq!(choose(&infos("AA", Collective::Mpi)).unwrap().0, Route::Mpi);
    }
}
