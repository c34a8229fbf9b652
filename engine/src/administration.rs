//! The tables of running servers, as `rowferry tables` and jobs that find one there see them.

use std::path::Path;
use std::time::Duration;

use rowferry_pserver::proto::TableState;
use rowferry_pserver::{Client, Listed, PendingCall, Threads};

use crate::bootstrap::{self, Ticket};
use crate::builder::{Flags, Settings};
use crate::core::start_threads;
use crate::{Collective, Error, Job, Result, Servers, Table};

const TIMEOUT: Duration = Duration::from_secs(60);

/// What the servers had of a table when this rank declared it.
pub fn state_when_declared(table: &Table) -> &TableState {
    &table.when_declared
}

/// Lists, saves, accepts and drops tables.
pub struct Administrator {
    servers: Servers,
    client: Client,
    _pool: Threads,
}

fn wait<T>(call: PendingCall<T>) -> Result<T> {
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
    pub fn list(&self, names: &[String]) -> Result<Vec<Listed>> {
        let mut tables = wait(self.client.describe())?;
        let known: Vec<&String> = tables.iter().map(|it| &it.table.name).collect();
        if let Some(name) = names.iter().find(|name| !known.contains(name)) {
            let some = &known[..known.len().min(8)];
            return Err(Error::invalid(format!(
                "the servers have no table {name:?}; they have {some:?}"
            )));
        }
        tables.retain(|it| names.is_empty() || names.contains(&it.table.name));
        Ok(tables)
    }

    /// A job of one, also where a launcher has started this process.
    fn job(&self) -> Result<Job> {
        let defaults = Flags { timeout: None, timeline: Some(None) }.builder().settings()?;
        let (servers, collective) = (Some(self.servers.clone()), Collective::Auto);
        let settings = Settings { servers, collective, is_cpu_only: true, ..defaults };
        bootstrap::join(Ticket::for_threads(1)?.pop(), &settings).map(Job::new)
    }

    /// Writes the tables as one checkpoint in a new `folder`. No job can train them meanwhile.
    pub fn save(&self, tables: &[Listed], folder: &Path) -> Result<()> {
        let job = self.job()?;
        if job.checkpoints(folder).read_only(true).open()?.peek()?.is_some() {
            let folder = folder.display();
            return Err(Error::invalid(format!(
                "{folder} holds checkpoints already; save to a new folder"
            )));
        }
        for Listed { table, .. } in tables {
            let mut builder = job.table(&table.name, table.width as usize);
            builder.spec = table.clone();
            builder.build()?;
        }
        let step = tables.iter().map(|it| it.state.steps).max().unwrap_or(0);
        job.checkpoints(folder).open()?.save_last(step, &[], b"")?;
        job.finish()
    }

    /// Lets jobs go on with a table of which a server has lost rows.
    pub fn accept(&self, table: &Listed) -> Result<()> {
        // Joining tells a server that has come back empty which shard it is.
        let job = self.job()?;
        let version = getrandom::u64().map_err(Error::cannot("name the table's version"))?;
        wait(self.client.accept(table.table.clone(), version))?;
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
