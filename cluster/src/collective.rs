//! The choice of a collective, as users name it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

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
