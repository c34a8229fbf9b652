//! The choice of a route for dense gradients: a pure function of what all ranks found.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::bootstrap::Card;
use crate::{Error, Result};

/// A way to carry dense gradients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Collective {
    /// The fastest that all ranks can use.
    #[default]
    Auto,
    /// Shared memory, for ranks on one host.
    Shm,
    /// MPI. On several hosts, ranks first sum through shared memory within each.
    Mpi,
    /// Summed in slices on the parameter servers. It needs nothing but the network.
    Pserver,
    /// NCCL, for ranks that each have a GPU. Asked for by name, it carries host data too.
    Nccl,
}

const COLLECTIVES: [(Collective, &str); 5] = [
    (Collective::Auto, "auto"),
    (Collective::Shm, "shm"),
    (Collective::Mpi, "mpi"),
    (Collective::Pserver, "pserver"),
    (Collective::Nccl, "nccl"),
];

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = COLLECTIVES.iter().find(|(collective, _)| collective == self);
        f.write_str(name.map_or("", |(_, name)| name))
    }
}

impl FromStr for Collective {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = COLLECTIVES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(collective, _)| *collective).ok_or_else(|| {
            let names = COLLECTIVES.map(|(_, name)| name).join(", ");
            Error::invalid(format!("there is no such collective; choose one of {names}"))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    SharedMemory,
    Mpi,
    TwoLevel,
    Fallback,
}

pub(super) fn count_hosts(cards: &[Card]) -> usize {
    cards.iter().map(|card| &card.machine).collect::<HashSet<_>>().len()
}

/// The route, and a clause that says why.
pub(super) fn choose(cards: &[Card]) -> Result<(Route, String)> {
    let wanted = cards[0].wanted;
    if let Some(other) = cards.iter().position(|card| card.wanted != wanted) {
        let theirs = cards[other].wanted;
        return Err(Error::invalid(format!(
            "rank 0 asks for the collective `{wanted}`, but rank {other} for `{theirs}`; give all ranks the same"
        )));
    }
    let lacking = |what: &str, why: fn(&Card) -> Option<&String>| {
        let mut ranks = cards.iter().enumerate();
        ranks.find_map(|(rank, card)| {
            Some(format!("rank {rank} on {} has no {what}: {}", card.host, why(card)?))
        })
    };
    let no_mpi = lacking("MPI", |card| card.no_mpi.as_ref());
    let no_mailbox = lacking("shared memory", |card| card.no_shared_memory.as_ref());
    let hosts = count_hosts(cards);
    let domains = cards.iter().map(Card::memory_domain).collect::<HashSet<_>>().len();
    let has_levels = 1 < domains && domains < cards.len() && no_mailbox.is_none();
    let mpi_route = if has_levels { Route::TwoLevel } else { Route::Mpi };
    let no_shm = if hosts > 1 {
        Some(format!("the ranks are on {hosts} hosts"))
    } else if domains > 1 {
        Some("the ranks are of different users, or in different namespaces".to_owned())
    } else {
        no_mailbox
    };

    let asked = format!("`{wanted}` was asked for");
    match (wanted, no_shm, no_mpi) {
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
    fn cards(hosts: &str, wanted: Collective) -> Vec<Card> {
        let card = |host: char| Card {
            host: host.to_lowercase().collect(),
            machine: host.to_lowercase().collect(),
            no_mpi: host.is_lowercase().then(|| "not installed".to_owned()),
            wanted,
            ..Card::default()
        };
        hosts.chars().map(card).collect()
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
            assert_eq!(choose(&cards(hosts, Collective::Auto)).unwrap().0, route, "{hosts}");
        }
        let (_, why) = choose(&cards("AABb", Collective::Auto)).unwrap();
        assert_eq!(why, "the ranks are on 2 hosts, and rank 3 on b has no MPI: not installed");

        let mut walled = cards("AA", Collective::Auto);
        walled[1].container = "another".to_owned();
        assert_eq!((choose(&walled).unwrap().0, count_hosts(&walled)), (Route::Mpi, 1));

        let mut cramped = cards("aa", Collective::Auto);
        cramped[1].no_shared_memory = Some("forbidden".to_owned());
        assert_eq!(choose(&cramped).unwrap().0, Route::Fallback);
    }

    #[test]
    fn a_route_that_was_asked_for_never_falls_back() {
        let refusal = |cards: Vec<Card>| choose(&cards).unwrap_err().to_string();
        assert!(refusal(cards("AB", Collective::Shm)).contains("on 2 hosts"));
        assert!(refusal(cards("Aa", Collective::Mpi)).contains("rank 1 on a has no MPI"));
        let divided = [cards("A", Collective::Mpi), cards("A", Collective::Shm)].concat();
        assert!(refusal(divided).contains("`mpi`, but rank 1 for `shm`"));
        assert_eq!(choose(&cards("AA", Collective::Mpi)).unwrap().0, Route::Mpi);
    }
}
