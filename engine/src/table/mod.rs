//! Embedding tables, whose rows live on the parameter servers.

mod builder;

use std::fmt;
use std::sync::Arc;

pub use builder::{Initializer, TableBuilder, WhenFull};
use parking_lot::Mutex;
use rowferry_kernels::{first_non_finite, scatter};
use rowferry_pserver::{Cursor, Lookup, Selection, limits, out_of_range, proto};

use crate::core::Core;
use crate::{Error, Optimizer, Prefetch, Result};

/// A table with a row for any 64-bit id. A row takes memory only once a step has updated it.
///
/// ```
/// # let job = rowferry::Job::init()?;
/// let items = job.table("items", 2).initializer(rowferry::Initializer::constant(0.0)).build()?;
/// items.set(&[7, 8], &[1.0, 2.0, 3.0, 4.0])?;
/// items.delete(&[8])?;
/// assert_eq!(items.prefetch(&[7, 8])?.wait()?.expand(), [1.0, 2.0, 0.0, 0.0]);
/// for page in items.scan() {
///     assert!(page?.ids.iter().all(|&id| id == 7));
/// }
/// assert_eq!(items.summary()?.rows, 1);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    pub(crate) core: Arc<Core>,
    pub(crate) spec: Arc<proto::Table>,
    pub(crate) optimizer: Arc<Mutex<Option<Optimizer>>>,
    pub(crate) wire: proto::Precision,
    pub(crate) when_declared: Arc<proto::TableState>,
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
        let (name, found, most) = (&table.name, ids.len(), limits::IDS);
        return Err(Error::invalid(format!(
            "table {name:?}: {found} ids in one call; cut them into batches of at most {most}"
        )));
    }
    if let Some(height) = table.height
        && let Some(&id) = ids.iter().find(|&&id| id >= height)
    {
        return Err(Error::invalid(out_of_range(&table.name, id, height)));
    }
    Ok(Selection::new(ids, shards))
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

    /// Starts to fetch the rows of `ids`, as they are after this rank's last committed step.
    ///
    /// This is no collective call, and it changes nothing: an id that was never updated reads as
    /// its initial value.
    pub fn prefetch(&self, ids: &[u64]) -> Result<Prefetch> {
        self.core.check_alive("a prefetch")?;
        let (lookup, prefetch) = self.prepare(&self.core, ids)?;
        self.core.client.prefetch(vec![lookup]);
        Ok(prefetch)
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
        self.set_as(ids, values, false)
    }

    /// Initial rows are nobody's work, so any job may load over them.
    pub(crate) fn set_as(&self, ids: &[u64], values: &[f32], is_initial: bool) -> Result<()> {
        self.core.check_alive("a set of rows")?;
        self.check_length("values", values, ids.len())?;
        if let Some(at) = first_non_finite(values) {
            let (name, id, value) = (self.name(), ids[at / self.width()], values[at]);
            return Err(Error::invalid(format!("table {name:?}: a value for id {id} is {value}")));
        }
        let selection = select(&self.spec, ids, self.core.client.shards())?;
        let mut distinct = vec![0.0; selection.ids().len() * self.width()];
        scatter(values, self.width(), selection.index(), self.width(), &mut distinct);
        self.core.wait(&self.core.client.set(self.spec.clone(), selection, distinct, is_initial))
    }

    /// Like [`set`](Self::set), for the optimizer's state and the table's step count.
    pub(crate) fn set_state(&self, ids: &[u64], state: &[f32], steps: u64) -> Result<()> {
        self.core.check_alive("a set of rows")?;
        let (name, width, found) = (self.name(), self.spec.state_width(), state.len());
        if found != ids.len() * width {
            return Err(Error::invalid(format!(
                "table {name:?}: the optimizer's state has {found} values, but {} rows need {width} each",
                ids.len()
            )));
        }
        if width == 0 {
            return Ok(());
        }
        let selection = select(&self.spec, ids, self.core.client.shards())?;
        let mut distinct = vec![0.0; selection.ids().len() * width];
        scatter(state, width, selection.index(), width, &mut distinct);
        self.core.wait(&self.core.client.set_state(self.spec.clone(), selection, distinct, steps))
    }

    /// Removes rows, so that their ids start afresh. Like [`set`](Self::set), it acts at once.
    pub fn delete(&self, ids: &[u64]) -> Result<()> {
        self.core.check_alive("a delete of rows")?;
        let selection = select(&self.spec, ids, self.core.client.shards())?;
        self.core.wait(&self.core.client.delete(self.spec.clone(), selection))
    }

    /// Reads all stored rows, about a megabyte at a time. Steps may go on meanwhile: a row that
    /// exists throughout is on exactly one page.
    pub fn scan(&self) -> impl Iterator<Item = Result<Page>> {
        let mut cursor = Some(Cursor::default());
        std::iter::from_fn(move || {
            let at = cursor.take()?;
            let fetch = |()| self.core.wait(&self.core.client.scan(self.name(), at));
            let page = self.core.check_no_rows_are_lost().and_then(fetch);
            Some(page.map(|page| {
                cursor = page.next;
                Page { ids: page.ids.to_vec(), values: page.values.to_vec() }
            }))
        })
    }

    /// Counts and hashes all rows, which takes a pass over the table.
    pub fn summary(&self) -> Result<TableSummary> {
        self.core.check_alive("a summary")?;
        let summary = self.core.wait(&self.core.client.summarize(self.name()))?;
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
        let (name, width, found) = (self.name(), self.width(), values.len());
        if found == rows * width {
            return Ok(());
        }
        let needed = rows * width;
        Err(Error::invalid(format!(
            "table {name:?}: `{what}` has {found} values, but {rows} rows of width {width} need {needed}"
        )))
    }

    pub(crate) fn check_owner(&self, core: &Arc<Core>) -> Result<()> {
        if Arc::ptr_eq(&self.core, core) {
            return Ok(());
        }
        Err(Error::invalid(format!("table {:?} belongs to another job", self.name())))
    }

    /// A look-up for some call of `core` to carry, and the handle on its rows.
    pub(crate) fn prepare(&self, core: &Arc<Core>, ids: &[u64]) -> Result<(Lookup, Prefetch)> {
        self.check_owner(core)?;
        core.check_no_rows_are_lost()?;
        let selection = Arc::new(select(&self.spec, ids, core.client.shards())?);
        let (lookup, pending) = Lookup::new(self.spec.clone(), selection.clone(), self.wire);
        Ok((lookup, Prefetch::new(self.clone(), selection, pending)))
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({:?}, width {})", self.name(), self.width())
    }
}
