//! Rows on their way from the servers, and rows that have arrived.

use std::fmt;
use std::sync::{Arc, Weak};

use rowferry_kernels::first_beyond;
use rowferry_pserver::{Fetched, Gradient, PendingCall, Selection};
use rowferry_serialization::Shared;

use crate::{Bags, Error, Result, Table, wire};

/// Rows that are being fetched in the background.
#[must_use = "the rows arrive through `wait`"]
pub struct Prefetch {
    table: Table,
    selection: Arc<Selection>,
    pending: PendingCall<Fetched>,
    /// Alive while the step that will carry this look-up is uncommitted.
    pub(crate) open_step: Weak<()>,
    /// The most rounds that come before this look-up.
    rounds: u64,
}

impl Prefetch {
    pub(crate) fn new(
        table: Table,
        selection: Arc<Selection>,
        pending: PendingCall<Fetched>,
    ) -> Self {
        let rounds = if table.core.is_forked() { 0 } else { table.core.rounds() };
        Self { table, selection, pending, open_step: Weak::new(), rounds }
    }

    /// Says that the look-up goes with a round that has yet to start.
    pub(crate) fn ride(&mut self) {
        self.rounds = u64::MAX;
    }

    /// Waits for the rows.
    pub fn wait(self) -> Result<Rows> {
        let Self { table, selection, pending, open_step, rounds } = self;
        if open_step.strong_count() > 0 {
            return Err(Error::invalid(
                "rows from `Step::prefetch` exist only after that step's `commit`",
            ));
        }
        let values =
            table.core.wait_behind(rounds, &pending)?.into_values().map_err(Error::from_client)?;
        Ok(Rows { table, selection, values })
    }
}

/// The rows of one batch of ids. Each distinct id's row is held once.
///
/// ```
/// # let job = rowferry::Job::init()?;
/// let items = job.table("items", 1).build()?;
/// items.set(&[7, 8], &[0.7, 0.8])?;
/// let rows = items.prefetch(&[8, 7, 8])?.wait()?;
/// assert_eq!(rows.expand(), [0.8, 0.7, 0.8]);
/// assert_eq!(rows.distinct_values().len(), 2);
/// assert_eq!(rows.distinct_ids()[rows.index()[2] as usize], 8);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rows {
    pub(crate) table: Table,
    pub(crate) selection: Arc<Selection>,
    pub(crate) values: Shared<f32>,
}

impl Rows {
    /// The number of ids asked for, repeats included.
    pub fn len(&self) -> usize {
        self.index().len()
    }

    /// Whether no id was asked for.
    pub fn is_empty(&self) -> bool {
        self.index().is_empty()
    }

    /// The row of each id asked for, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        let width = self.table.width();
        self.index().iter().map(move |&at| &self.values[at as usize * width..][..width])
    }

    /// The row of each id asked for, in order, as one array.
    pub fn expand(&self) -> Vec<f32> {
        self.table.core.pool.executor().expand(&self.values, self.table.width(), self.index())
    }

    /// One row for each bag, whose ids these rows were fetched for. An empty bag gives zeros.
    pub fn pool(&self, bags: &Bags<'_>) -> Result<Vec<f32>> {
        self.check_are_for(bags)?;
        let width = self.table.width();
        let mut pooled = vec![0.0; bags.count() * width];
        let executor = self.table.core.pool.executor();
        executor.pool(&self.values, width, self.index(), bags.bagging(), &mut pooled);
        Ok(pooled)
    }

    pub(crate) fn check_are_for(&self, bags: &Bags<'_>) -> Result<()> {
        let distinct = self.distinct_ids();
        if self.index().iter().map(|&at| &distinct[at as usize]).eq(bags.ids()) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "table {:?}: these rows were not fetched for `bags.ids()`",
            self.table.name()
        )))
    }

    /// Checks a gradient for the distinct ids. A value that is out of range ends the job.
    pub(crate) fn gradient(&self, values: Vec<f32>) -> Result<Gradient> {
        let (table, optimizer) = (&self.table, self.table.optimizer_for_step()?);
        if let Some(at) = first_beyond(&values, optimizer.rule().largest_gradient()) {
            let id = self.distinct_ids()[at / table.width()];
            let what = format_args!("the gradient of id {id} in table {:?}", table.name());
            return Err(table.core.fail(Error::non_finite(what, values[at])));
        }
        wire::check_range(&values, table.wire, table.name()).map_err(|e| table.core.fail(e))?;
        Ok(Gradient::new(table.spec.clone(), optimizer, self.selection.clone(), values, table.wire))
    }

    /// The distinct ids. Their order depends on the number of shards.
    pub fn distinct_ids(&self) -> &[u64] {
        self.selection.ids()
    }

    /// The row of each distinct id, as one array.
    pub fn distinct_values(&self) -> &[f32] {
        &self.values
    }

    /// For each id asked for, its position among the distinct ones.
    pub fn index(&self) -> &[u32] {
        self.selection.index()
    }
}

impl fmt::Debug for Prefetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prefetch({} ids of {:?})", self.selection.index().len(), self.table)
    }
}
