//! The tables of running servers, as `rowferry tables` and jobs that find one there see them.

use std::path::Path;
use std::time::Duration;

use rowferry_pserver::proto::{self, TableState};
use rowferry_pserver::{Client, Threads, Ticket as Call};

use crate::bootstrap::{self, Ticket};
use crate::builder::{Flags, Settings};
use crate::core::start_threads;
use crate::{Collective, Error, Job, Result, Servers, Table};

const TIMEOUT: Duration = Duration::from_secs(60);

/// What the servers had of a table when this rank declared it.
pub fn state_when_declared(table: &Table) -> &TableState {
    &table.when_declared
}

/// Lists, saves and drops tables.
pub struct Administrator {
    servers: Servers,
    client: Client,
    _pool: Threads,
}

fn wait<T>(call: Call<T>) -> Result<T> {
    call.wait().map_err(Error::from_client)
}

impl Administrator {
    /// For `servers`, or else for those that the environment names.
    pub fn connect(servers: Option<Servers>) -> Result<Self> {
        let servers = match servers {
            Some(servers) => servers.over_environment()?,
            None => Servers::from_environment_or(None)?
                .ok_or_else(|| Error::invalid("no servers are named; pass --connect ADDR,…"))?,
        };
        let pool = start_threads(1)?;
        Ok(Self { client: servers.client(None, TIMEOUT, &pool)?, servers, _pool: pool })
    }

    /// The tables with these names, or with none, all of them. They come in the order of their names.
    pub fn list(&self, names: &[String]) -> Result<Vec<(proto::Table, TableState)>> {
        let mut tables = wait(self.client.describe())?;
        let known: Vec<&String> = tables.iter().map(|(table, _)| &table.name).collect();
        if let Some(name) = names.iter().find(|name| !known.contains(name)) {
            let some = &known[..known.len().min(8)];
            return Err(Error::invalid(format!(
                "the servers have no table {name:?}; they have {some:?}"
            )));
        }
        tables.retain(|(table, _)| names.is_empty() || names.contains(&table.name));
        Ok(tables)
    }

    /// Writes the tables as one checkpoint in a new `folder`. No job can train them meanwhile.
    pub fn save(&self, tables: &[(proto::Table, TableState)], folder: &Path) -> Result<()> {
        // A job of its own, also where a launcher has started this process.
        let defaults = Flags { timeout: None, timeline: Some(None) }.builder().settings()?;
        let (servers, collective) = (Some(self.servers.clone()), Collective::Auto);
        let settings = Settings { servers, collective, is_cpu_only: true, ..defaults };
        let job = Job::new(bootstrap::join(Ticket::for_threads(1)?.pop(), &settings)?);
        for (declared, _) in tables {
            let mut builder = job.table(&declared.name, declared.width as usize);
            builder.spec = declared.clone();
            builder.build()?;
        }
        let step = tables.iter().map(|(_, state)| state.steps).max().unwrap_or(0);
        job.checkpoints(folder).open()?.save_last(step, &[], b"")?;
        job.finish()
    }

    /// Fails if a live job holds the table.
    pub fn check_may_drop(&self, name: &str) -> Result<()> {
        wait(self.client.drop_table(name, true)).map(drop)
    }

    /// Removes a table, and says what it was.
    pub fn drop_table(&self, name: &str) -> Result<TableState> {
        wait(self.client.drop_table(name, false))
    }
}
