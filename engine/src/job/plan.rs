//! Which route each variable takes, and why.

use std::collections::HashSet;
use std::fmt;

use rowferry_cluster::{Routes, count};
use rowferry_pserver::proto;

use crate::{Collective, Error, Result};

/// A plan lists this many variables of each kind, and sums up the rest.
const LISTED: usize = 8;

/// The routes of a job. All ranks derive the same plan, and it never changes. Print it to see it.
#[derive(Clone, Debug)]
pub struct Plan {
    routes: Routes,
    /// Names and sizes.
    pub(crate) dense: Vec<(String, String)>,
    /// Dense weights that a framework holds.
    foreign: Vec<(String, String)>,
    tables: Vec<(String, String)>,
    names: HashSet<String>,
}

impl Plan {
    pub(super) fn new(routes: Routes) -> Self {
        Self { routes, dense: vec![], foreign: vec![], tables: vec![], names: HashSet::new() }
    }

    /// What carries dense gradients, or at least those on GPUs. Never [`Collective::Auto`].
    pub fn collective(&self) -> Collective {
        self.routes.collective()
    }

    /// The number of parameter servers in processes of their own: 0 when each worker holds a shard.
    pub fn servers(&self) -> usize {
        self.routes.servers
    }

    /// Whether the servers were running before the job, so that their rows outlive it.
    pub fn is_connected(&self) -> bool {
        self.routes.is_connected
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
        let name = self.claim(name)?;
        self.dense.push((name, format!("{} of f32", count(len, "value"))));
        Ok(())
    }

    pub(crate) fn add_foreign(&mut self, name: &str, description: &str) {
        self.foreign.push((name.escape_debug().to_string(), description.to_owned()));
    }

    pub(crate) fn add_table(&mut self, table: &proto::Table) -> Result<()> {
        let name = self.claim(&table.name)?;
        let ids = table.height.map_or("any id".to_owned(), |height| format!("ids below {height}"));
        let width = count(table.width as usize, "value");
        self.tables.push((name, format!("{width} a row, for {ids}")));
        Ok(())
    }
}

fn list(variables: &[(String, String)]) -> String {
    let lines = variables.iter().map(|(name, size)| format!("\n    {name:<16} {size}"));
    let listed: String = lines.take(LISTED).collect();
    match variables.len().saturating_sub(LISTED) {
        0 => listed,
        more => format!("{listed}\n    and {more} more"),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.routes.write(f, &(list(&self.dense) + &list(&self.foreign)), &list(&self.tables))
    }
}
