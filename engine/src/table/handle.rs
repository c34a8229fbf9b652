//! A table that has been declared.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rowferry_kernels::{first_non_finite, scatter};
use rowferry_pserver::{Cursor, PendingCall, Selection, limits, out_of_range, proto};

use crate::job::JobState;
use crate::optimizer::Optimizer;
use crate::{Error, Result};

/// A table with a row for any 64-bit id. A row takes memory only once a step has updated it.
///
/// ```
/// # let job = rowferry::Job::init()?;
/// let items = job.table("items", 2).initializer(rowferry::Initializer::constant(0.0)).build()?;
/// items.set(&[7, 8], &[1.0, 2.0, 3.0, 4.0])?;
/// items.delete(&[8])?;
/// assert_eq!(items.prefetch(&[7, 8])?.wait()?.expand(), [1.0, 2.0, 0.0, 0.0]);
/// assert_eq!(items.contains(&[8, 7, 7])?, [false, true, true]);
/// for page in items.scan() {
///     assert!(page?.ids.iter().all(|&id| id == 7));
/// }
/// assert_eq!(items.summary()?.rows, 1);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    pub(crate) state: Arc<JobState>,
    pub(crate) spec: Arc<proto::Table>,
    pub(crate) optimizer: Arc<Mutex<Option<Optimizer>>>,
    pub(crate) wire: proto::Precision,
    pub(super) when_declared: Arc<TableState>,
    /// Under its own cap, or that of a server.
    pub(super) spills: bool,
    /// Set once this rank has dropped or released it.
    pub(crate) is_gone: Arc<AtomicBool>,
}

/// What the servers had of a table, from [`Table::when_declared`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableState {
    /// The rows stored, on all shards.
    pub rows: u64,
    /// The steps that the table had taken.
    pub steps: u64,
    /// Whether it held nothing that a job had put there.
    pub is_empty: bool,
    /// The checkpoint that holds just these rows, if one does.
    pub saved_in: Option<PathBuf>,
}

/// A table's size and hash, from [`Table::summary`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableSummary {
    /// The rows stored, on all shards.
    pub rows: u64,
    /// A hash of the name, the ids and the weights. It does not depend on the number of shards.
    pub digest: u128,
}

/// Some of a table's rows, from [`Table::scan`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The ids, in no particular order.
    pub ids: Vec<u64>,
    /// A row for each.
    pub values: Vec<f32>,
}

/// Checks a batch of ids against a table's limits, and groups the distinct ones by shard.
pub(crate) fn select(table: &proto::Table, ids: &[u64], shards: usize) -> Result<Selection> {
    if ids.len() > limits::IDS {
        return Err(Error::invalid(format!(
            "table {:?}: {} ids in one call; cut them into batches of at most {}",
            table.name,
            ids.len(),
            limits::IDS
        )));
    }
    let selection = Selection::new(ids, shards);
    if let Some(height) = table.height
        && let Some(&id) = selection.ids().iter().find(|&&id| id >= height)
    {
        return Err(Error::invalid(out_of_range(&table.name, id, height)));
    }
    Ok(selection)
}

impl Table {
    /// The name that it was declared with.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.spec.width as usize
    }

    /// What running servers had of it when this rank declared it.
    pub fn when_declared(&self) -> &TableState {
        &self.when_declared
    }

    /// Changes the hyperparameters from the next step on. Do it on every rank.
    pub fn set_optimizer(&self, optimizer: Optimizer) -> Result<()> {
        let mut current = self.optimizer.lock();
        optimizer.check_successor(current.as_ref(), self.name())?;
        *current = Some(optimizer);
        Ok(())
    }

    /// Gives each id the row at its place in `values`, and fresh optimizer state. Of repeated ids,
    /// the last counts. This works on a frozen table too.
    ///
    /// It takes effect at once and is no collective call, so put a barrier between it and the
    /// other ranks' reads.
    pub fn set(&self, ids: &[u64], values: &[f32]) -> Result<()> {
        self.assign(ids, values, |selection, rows| {
            self.state.client().set(self.spec.clone(), selection, rows, false)
        })
    }

    /// Like [`set`](Self::set), for the rows that a model starts from. Those are nobody's work, so
    /// any job may load a checkpoint over them.
    pub fn set_initial(&self, ids: &[u64], values: &[f32]) -> Result<()> {
        self.assign(ids, values, |selection, rows| {
            self.state.client().set(self.spec.clone(), selection, rows, true)
        })
    }

    /// Like [`set`](Self::set), but the optimizer's state stays.
    pub fn set_weights(&self, ids: &[u64], values: &[f32]) -> Result<()> {
        self.assign(ids, values, |selection, rows| {
            self.state.client().set_weights(self.spec.clone(), selection, rows)
        })
    }

    fn assign(
        &self,
        ids: &[u64],
        values: &[f32],
        call: impl FnOnce(Selection, Vec<f32>) -> PendingCall<()>,
    ) -> Result<()> {
        self.state.monitor().check_running("a set of rows")?;
        self.check_length("values", values, ids.len())?;
        if let Some(at) = first_non_finite(values) {
            let id = ids[at / self.width()];
            let why = format!("table {:?}: a value for id {id} is {}", self.name(), values[at]);
            return Err(Error::invalid(why));
        }
        let (selection, distinct) = self.last_of_each_id(ids, values, self.width())?;
        self.state.monitor().wait(&call(selection, distinct))
    }

    /// Overwrites the optimizer's state of some rows, in the order that checkpoints have it, and the
    /// table's step count. The weights stay. One rank calls it, between steps.
    pub fn set_optimizer_state(&self, ids: &[u64], state: &[f32], steps: u64) -> Result<()> {
        self.state.monitor().check_running("a set of rows")?;
        let width = self.spec.state_width();
        if state.len() != ids.len() * width {
            return Err(Error::invalid(format!(
                "table {:?}: the optimizer's state has {} values, but {} rows need {width} each",
                self.name(),
                state.len(),
                ids.len()
            )));
        }
        if width == 0 {
            return Ok(());
        }
        let (selection, distinct) = self.last_of_each_id(ids, state, width)?;
        let call = self.state.client().set_state(self.spec.clone(), selection, distinct, steps);
        self.state.monitor().wait(&call)
    }

    fn last_of_each_id(
        &self,
        ids: &[u64],
        values: &[f32],
        width: usize,
    ) -> Result<(Selection, Vec<f32>)> {
        let selection = self.select(ids)?;
        let mut distinct = vec![0.0; selection.ids().len() * width];
        scatter(values, width, selection.index(), width, &mut distinct);
        Ok((selection, distinct))
    }

    pub(crate) fn check_exists(&self) -> Result<()> {
        if self.is_gone.load(Relaxed) {
            return Err(Error::invalid(format!(
                "table {:?} was dropped; declare it anew",
                self.name()
            )));
        }
        Ok(())
    }

    pub(crate) fn select(&self, ids: &[u64]) -> Result<Selection> {
        self.check_exists()?;
        select(&self.spec, ids, self.state.client().shards())
    }

    /// Removes rows, so that their ids start afresh. Like [`set`](Self::set), it acts at once.
    pub fn delete(&self, ids: &[u64]) -> Result<()> {
        self.state.monitor().check_running("a delete of rows")?;
        self.state.monitor().wait(&self.state.client().delete(self.spec.clone(), self.select(ids)?))
    }

    /// For each id, whether it has a row. This rank's committed steps count.
    pub fn contains(&self, ids: &[u64]) -> Result<Vec<bool>> {
        self.state.check_no_rows_are_lost()?;
        self.state.wait_for_last_round()?;
        let search = self.state.client().contains(self.spec.clone(), self.select(ids)?);
        self.state.monitor().wait(&search)
    }

    /// Reads all stored rows, about a megabyte at a time. Steps may go on meanwhile: a row that
    /// exists throughout is on exactly one page.
    pub fn scan(&self) -> impl Iterator<Item = Result<Page>> + use<> {
        let table = self.clone();
        let mut cursor = Some(Cursor::default());
        std::iter::from_fn(move || {
            let at = cursor.take()?;
            let fetch =
                |()| table.state.monitor().wait(&table.state.client().scan(table.name(), at));
            let page = table.state.check_no_rows_are_lost().and_then(fetch);
            Some(page.map(|page| {
                cursor = page.next;
                Page { ids: page.ids.to_vec(), values: page.values.to_vec() }
            }))
        })
    }

    /// Counts and hashes all rows, which takes a pass over the table.
    pub fn summary(&self) -> Result<TableSummary> {
        self.state.monitor().check_running("a summary")?;
        let summary = self.state.monitor().wait(&self.state.client().summarize(self.name()))?;
        Ok(TableSummary { rows: summary.rows, digest: summary.digest })
    }

    pub(crate) fn optimizer_for_step(&self) -> Result<proto::Optimizer> {
        let name = self.name();
        let frozen =
            || Error::invalid(format!("table {name:?} is frozen; declare it with an optimizer"));
        self.optimizer.lock().as_ref().map(Optimizer::on_rows).ok_or_else(frozen)
    }

    /// Checks that `values` is `rows` rows of this table.
    pub(crate) fn check_length(&self, what: &str, values: &[f32], rows: usize) -> Result<()> {
        let width = self.width();
        if values.len() == rows * width {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "table {:?}: `{what}` has {} values, but {rows} rows of width {width} need {}",
            self.name(),
            values.len(),
            rows * width
        )))
    }

    pub(crate) fn check_owner(&self, state: &Arc<JobState>) -> Result<()> {
        if Arc::ptr_eq(&self.state, state) {
            return Ok(());
        }
        Err(Error::invalid(format!("table {:?} belongs to another job", self.name())))
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({:?}, width {})", self.name(), self.width())
    }
}
