//! The tables of running servers, seen from outside any job.

use std::path::Path;
use std::time::Duration;

use rowferry::internal::{declare_table, join};
use rowferry::{Error, Job, Result};
use rowferry_cluster::{Credentials, RunningServers, Settings, start_threads};
use rowferry_pserver::proto::{Table, TableState};
use rowferry_pserver::{Client, Listed, PendingCall, Threads};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Lists, saves, accepts and drops tables.
pub(super) struct Administrator {
    servers: RunningServers,
    client: Client,
    _threads: Threads,
}

fn wait<T>(call: PendingCall<T>) -> Result<T> {
    call.wait().map_err(Error::from_client)
}

impl Administrator {
    /// For `servers`, or else for those that the environment names.
    pub(super) fn connect(servers: Option<RunningServers>) -> Result<Self> {
        let servers = match servers {
            Some(servers) => servers.over_environment()?,
            None => RunningServers::from_environment_or(None)?
                .ok_or_else(|| Error::invalid("no servers are named; pass --connect ADDR,…"))?,
        };
        let threads = start_threads(1)?;
        Ok(Self { client: servers.client(None, TIMEOUT, &threads)?, servers, _threads: threads })
    }

    /// The tables with these names, or with none, all of them. They come in the order of their names.
    pub(super) fn list(&self, names: &[String]) -> Result<Vec<Listed>> {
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
        let timeout = Settings::default().with_environment()?.timeout;
        let servers = Some(self.servers.clone());
        let settings = Settings { servers, timeout, is_cpu_only: true, ..Settings::default() };
        join(Credentials::for_threads(1)?.pop(), &settings)
    }

    /// Writes the tables as one checkpoint in a new `folder`. No job can train them meanwhile.
    pub(super) fn save(&self, tables: &[Listed], folder: &Path) -> Result<()> {
        let job = self.job()?;
        if job.checkpoints(folder).read_only(true).open()?.peek()?.is_some() {
            let folder = folder.display();
            return Err(Error::invalid(format!(
                "{folder} holds checkpoints already; save to a new folder"
            )));
        }
        for Listed { table, .. } in tables {
            declare_table(&job, table.clone())?;
        }
        let step = tables.iter().map(|it| it.state.steps).max().unwrap_or(0);
        job.checkpoints(folder).open()?.save_last(step, &[], b"")?;
        job.finish()
    }

    /// Lets jobs go on with a table of which a server has lost rows.
    pub(super) fn accept(&self, table: &Table) -> Result<()> {
        // Joining tells a server that has come back empty which shard it is.
        let job = self.job()?;
        let version = getrandom::u64().map_err(Error::cannot("name the table's version"))?;
        wait(self.client.accept(table.clone(), version))?;
        job.finish()
    }

    /// Fails if a live job holds the table.
    pub(super) fn check_may_drop(&self, name: &str) -> Result<()> {
        wait(self.client.drop_table(name, true)).map(drop)
    }

    /// Removes a table, and says what it was.
    pub(super) fn drop_table(&self, name: &str) -> Result<TableState> {
        wait(self.client.drop_table(name, false))
    }
}
