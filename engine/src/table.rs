//! Embedding tables, whose rows live on the parameter servers.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use rowferry_pserver::proto::initializer::{Distribution, Normal, Uniform};
use rowferry_pserver::{Lookup, Selection, limits, proto};

use crate::core::Core;
use crate::optimizer::Kind;
use crate::{Error, Optimizer, Prefetch, Result};

/// How a row starts. Its value depends only on the seed, the table's name and the id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Initializer(Distribution);

impl Initializer {
    /// Every value is `value`.
    pub fn constant(value: f32) -> Self {
        Self(Distribution::Constant(value))
    }

    /// Values are spread evenly from `low` to `high`.
    pub fn uniform(low: f32, high: f32) -> Self {
        Self(Distribution::Uniform(Uniform { low, high }))
    }

    /// Values are normally distributed.
    pub fn normal(mean: f32, std: f32) -> Self {
        Self(Distribution::Normal(Normal { mean, std }))
    }
}

/// The options of a table, from [`Job::table`](crate::Job::table).
#[must_use = "a table exists only after `build`"]
pub struct TableBuilder<'job> {
    core: &'job Arc<Core>,
    spec: proto::Table,
    optimizer: Option<Optimizer>,
}

impl<'job> TableBuilder<'job> {
    pub(crate) fn new(core: &'job Arc<Core>, name: &str, width: usize) -> Self {
        let width = width.try_into().unwrap_or(u32::MAX);
        let spec = proto::Table { name: name.to_owned(), width, ..proto::Table::default() };
        Self { core, spec, optimizer: None }.initializer(Initializer::normal(0.0, 0.01))
    }

    /// How the rows are trained. Without an optimizer the table is frozen.
    pub fn optimizer(mut self, optimizer: Optimizer) -> Self {
        self.spec.rule = optimizer.on_rows().rule;
        self.spec.initial_accumulator = optimizer.initial_accumulator as f32;
        self.optimizer = Some(optimizer);
        self
    }

    /// How rows start: normal with mean 0 and deviation 0.01, unless set.
    pub fn initializer(mut self, initializer: Initializer) -> Self {
        self.spec.initializer = Some(proto::Initializer { distribution: Some(initializer.0) });
        self
    }

    /// The seed of the initial values: 0 unless set.
    pub fn seed(mut self, seed: u64) -> Self {
        self.spec.seed = seed;
        self
    }

    /// Creates the table on the servers, or checks that the one there is the same.
    pub fn build(self) -> Result<Table> {
        let Self { core, spec, optimizer } = self;
        core.check_alive()?;
        optimizer.map_or(Ok(()), |optimizer| optimizer.check(&spec.name))?;
        if optimizer.is_some_and(|optimizer| optimizer.kind == Kind::Adam) {
            return Err(Error::invalid(format!(
                "table {:?}: rows are trained by SGD or Adagrad",
                spec.name
            )));
        }
        core.wait(&core.client.declare(spec.clone()))?;
        core.plan.lock().add_table(&spec.name, spec.width as usize)?;
        Ok(Table {
            core: core.clone(),
            spec: Arc::new(spec),
            optimizer: Arc::new(Mutex::new(optimizer)),
        })
    }
}

/// A table with a row for any 64-bit id. A row takes memory only once a step has updated it.
#[derive(Clone)]
pub struct Table {
    pub(crate) core: Arc<Core>,
    pub(crate) spec: Arc<proto::Table>,
    pub(crate) optimizer: Arc<Mutex<Option<Optimizer>>>,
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
        self.core.check_alive()?;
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

    /// Counts and hashes all rows, which takes a pass over the table.
    pub fn summary(&self) -> Result<TableSummary> {
        self.core.check_alive()?;
        let summary = self.core.wait(&self.core.client.summarize(self.name()))?;
        Ok(TableSummary { rows: summary.rows, digest: summary.digest })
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
        if ids.len() > limits::IDS {
            let (name, found, most) = (self.name(), ids.len(), limits::IDS);
            return Err(Error::invalid(format!(
                "table {name:?}: {found} ids in one look-up; cut it into batches of at most {most}"
            )));
        }
        let selection = Arc::new(Selection::new(ids, core.client.shards()));
        let (lookup, ticket) = Lookup::new(self.spec.clone(), selection.clone());
        Ok((lookup, Prefetch::new(self.clone(), selection, ticket)))
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({:?}, width {})", self.name(), self.width())
    }
}
