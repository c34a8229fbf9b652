//! Reading rows from running servers, outside any job.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rowferry_cluster::start_threads;
use rowferry_pserver::proto::{self, Precision};
use rowferry_pserver::{Client, Fetched, Listed, Lookup, Threads};

use crate::table::select;
use crate::{Error, Result, Servers};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A read-only client, for scoring while a job trains. It never holds a step up.
///
/// Every row is whole and from one step. Rows on different servers may be one step apart.
///
/// ```no_run
/// use rowferry::{Reader, Servers};
///
/// let servers = Servers::at(["127.0.0.1:7164", "127.0.0.1:7165"]).token("sesame");
/// let rows: Vec<f32> = Reader::connect(&servers)?.lookup("embeddings", &[7, 8])?;
/// # Ok::<(), rowferry::Error>(())
/// ```
pub struct Reader {
    client: Client,
    tables: Mutex<HashMap<String, Arc<proto::Table>>>,
    is_replicated: AtomicBool,
    threads: Threads,
}

impl Reader {
    /// Connects to all the servers. A call that gets no answer fails after about 30 seconds.
    pub fn connect(servers: &Servers) -> Result<Self> {
        let threads = start_threads(1)?;
        let client = servers.client(TIMEOUT, &threads)?;
        let reader =
            Self { client, tables: Mutex::default(), is_replicated: false.into(), threads };
        reader.refresh()?;
        Ok(reader)
    }

    fn refresh(&self) -> Result<()> {
        let tables = self.client.describe().wait().map_err(Error::from_client)?;
        self.is_replicated.store(tables.iter().any(|it| !it.copies.is_empty()), Relaxed);
        let named = |Listed { table, .. }| (table.name.clone(), Arc::new(table));
        *self.tables.lock() = tables.into_iter().map(named).collect();
        Ok(())
    }

    fn table(&self, name: &str) -> Result<Arc<proto::Table>> {
        if !self.tables.lock().contains_key(name) {
            self.refresh()?;
        }
        let tables = self.tables.lock();
        tables.get(name).cloned().ok_or_else(|| {
            let some: Vec<&String> = tables.keys().take(8).collect();
            Error::invalid(format!("the servers have no table {name:?}; they have {some:?}"))
        })
    }

    /// The number of values in a row of `table`.
    pub fn width(&self, table: &str) -> Result<usize> {
        Ok(self.table(table)?.width as usize)
    }

    /// The row of each id, in order, as one array. An id with no row reads as its initial value.
    pub fn lookup(&self, table: &str, ids: &[u64]) -> Result<Vec<f32>> {
        match self.read(table, ids) {
            // Another copy may be the newest now.
            Err(_) if self.is_replicated.load(Relaxed) => self.read(table, ids),
            outcome => outcome,
        }
    }

    fn read(&self, table: &str, ids: &[u64]) -> Result<Vec<f32>> {
        let table = self.table(table)?;
        let selection = Arc::new(select(&table, ids, self.client.shards())?);
        let (lookup, pending) = Lookup::new(table.clone(), selection.clone(), Precision::F32);
        self.client.prefetch(vec![lookup]);
        let distinct = pending.wait().and_then(Fetched::into_values).map_err(|error| {
            // The table may have been dropped, and declared again with another width.
            self.tables.lock().remove(&table.name);
            Error::from_client(error)
        })?;
        Ok(self.threads.executor().expand(&distinct, table.width as usize, selection.index()))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reader({} servers)", self.client.shards())
    }
}
