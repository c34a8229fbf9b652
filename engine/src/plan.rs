//! Which route each variable takes, and why.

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
}

const COLLECTIVES: [(Collective, &str); 2] = [(Collective::Auto, "auto"), (Collective::Shm, "shm")];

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

/// The routes of a job. All ranks derive the same plan, and it never changes. Print it to see it.
#[derive(Clone, Debug)]
pub struct Plan {
    workers: usize,
    servers: usize,
    collective: Collective,
    reason: String,
    dense: Vec<(String, usize)>,
    tables: Vec<(String, usize)>,
    names: HashSet<String>,
}

/// A plan lists this many variables of each kind, and sums up the rest.
const LISTED: usize = 8;

impl Plan {
    /// A pure function of what all ranks found.
    pub(crate) fn decide(workers: &[Card], servers: usize) -> Result<Self> {
        if let Some(other) = workers.iter().find(|card| card.machine != workers[0].machine) {
            let (first, second) = (&workers[0].host, &other.host);
            return Err(Error::invalid(format!(
                "ranks on {first} and {second} cannot share memory"
            )));
        }
        Ok(Self {
            workers: workers.len(),
            servers,
            collective: Collective::Shm,
            reason: "all ranks are on one host".to_owned(),
            dense: Vec::new(),
            tables: Vec::new(),
            names: HashSet::new(),
        })
    }

    /// What carries dense gradients. Never [`Collective::Auto`].
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// The number of parameter servers in processes of their own: 0 when each worker holds a shard.
    pub fn servers(&self) -> usize {
        self.servers
    }

    pub(crate) fn has_tables(&self) -> bool {
        !self.tables.is_empty()
    }

    fn claim(&mut self, name: &str) -> Result<String> {
        if name.is_empty() || !self.names.insert(name.to_owned()) {
            return Err(Error::invalid(format!(
                "the name {name:?} is empty or taken; give each variable its own"
            )));
        }
        Ok(name.escape_debug().to_string())
    }

    pub(crate) fn add_dense(&mut self, name: &str, len: usize) -> Result<()> {
        self.claim(name).map(|name| self.dense.push((name, len)))
    }

    pub(crate) fn add_table(&mut self, name: &str, width: usize) -> Result<()> {
        self.claim(name).map(|name| self.tables.push((name, width)))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn list(
    f: &mut fmt::Formatter<'_>,
    variables: &[(String, usize)],
    size: impl Fn(usize) -> String,
) -> fmt::Result {
    for (name, number) in variables.iter().take(LISTED) {
        write!(f, "\n    {name:<16} {}", size(*number))?;
    }
    match variables.len().saturating_sub(LISTED) {
        0 => Ok(()),
        more => write!(f, "\n    and {more} more"),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plan for {}", count(self.workers, "worker"))?;
        write!(f, "\n  dense: allreduce over shared memory, because {}", self.reason)?;
        list(f, &self.dense, |len| format!("{} of f32", count(len, "value")))?;
        let shards = match self.servers {
            0 => format!("{} inside the workers", count(self.workers, "shard")),
            servers => count(servers, "server"),
        };
        write!(
            f,
            "\n  rows: prefetch from and send to {shards}, because a batch touches few rows"
        )?;
        list(f, &self.tables, |width| format!("{} a row, for any id", count(width, "value")))
    }
}
