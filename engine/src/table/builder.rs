//! The options with which a table is declared.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rowferry_pserver::proto::initializer::{Distribution, Normal, Uniform};
use rowferry_pserver::{Listed, proto};

use super::handle::{Table, TableState};
use crate::job::Job;
use crate::optimizer::Optimizer;
use crate::{DType, Error, Result, wire};

/// What happens when new rows would take more memory than a table may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// The step changes no row, and ends the job with an error of kind `Full`.
    Refuse,
    /// Rows that have not been updated for long make room.
    Evict,
    /// Rows that have not been read for long move to a file in the [`spill_dir`](TableBuilder::spill_dir).
    /// Every result has the same bits as with no cap.
    Spill,
}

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
///
/// ```
/// use rowferry::{Initializer, Optimizer, WhenFull};
///
/// # let job = rowferry::Job::init()?;
/// let users = job
///     .table("users", 16)
///     .initializer(Initializer::uniform(-0.05, 0.05))
///     .optimizer(Optimizer::rowwise_adagrad(0.02))
///     .min_count(2)
///     .max_memory(1 << 30, WhenFull::Evict)
///     .build()?;
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[must_use = "a table exists only after `build`"]
pub struct TableBuilder<'job> {
    job: &'job Job,
    spec: proto::Table,
    optimizer: Option<Optimizer>,
    wire: DType,
    expects_load: bool,
}

impl Job {
    /// Declares a table whose rows have `width` values. Every rank must declare it alike.
    pub fn table(&self, name: &str, width: usize) -> TableBuilder<'_> {
        let width = width.try_into().unwrap_or(u32::MAX);
        let spec = proto::Table { name: name.to_owned(), width, ..proto::Table::default() };
        TableBuilder { job: self, spec, optimizer: None, wire: DType::F32, expects_load: false }
            .initializer(Initializer::normal(0.0, 0.01))
    }
}

/// Declares a table just as running servers describe it.
pub fn declare_table(job: &Job, spec: proto::Table) -> Result<Table> {
    TableBuilder { spec, ..job.table("", 0) }.build()
}

impl<'job> TableBuilder<'job> {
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

    /// Gives the table the initial values and the digest of one called `name`.
    pub fn origin(mut self, name: &str) -> Self {
        self.spec.origin = name.to_owned();
        self
    }

    /// Says that a checkpoint may be loaded before the first step. If running servers have lost rows
    /// of the table, it then fails at its first use and not here, so that the load can restore it.
    pub fn expects_load(self, expects_load: bool) -> Self {
        Self { expects_load, ..self }
    }

    /// Allows only the ids below `height`; any other is an error. Rows still take memory only once
    /// they are updated.
    pub fn height(mut self, height: u64) -> Self {
        self.spec.height = Some(height);
        self
    }

    /// Gives an id a row only in the `steps`-th step that has a gradient for it, and applies that
    /// gradient first. Until then it reads as its initial value, and costs about 30 bytes.
    pub fn min_count(mut self, steps: u32) -> Self {
        self.spec.min_count = steps;
        self
    }

    /// Forgets a row, or an id's count, once `steps` of the table's steps in a row had no gradient
    /// for it. The id then starts afresh.
    pub fn max_age(mut self, steps: u32) -> Self {
        self.spec.max_age = Some(steps);
        self
    }

    /// Limits the memory of rows, optimizer state, counts and index, on all shards together.
    /// Which rows a cap evicts depends on the number of shards.
    pub fn max_memory(mut self, bytes: u64, when_full: WhenFull) -> Self {
        self.spec.max_bytes = Some(bytes);
        self.spec.set_when_full(match when_full {
            WhenFull::Refuse => proto::WhenFull::Refuse,
            WhenFull::Evict => proto::WhenFull::Evict,
            WhenFull::Spill => proto::WhenFull::Spill,
        });
        self
    }

    /// The folder for [`WhenFull::Spill`], on a local disk of each shard's host. Running servers use
    /// their own `--spill-dir` instead.
    pub fn spill_dir(mut self, dir: impl AsRef<Path>) -> Self {
        let dir = std::path::absolute(&dir).unwrap_or_else(|_| dir.as_ref().to_owned());
        self.spec.spill_dir = dir.display().to_string();
        self
    }

    /// Has all tables that spill, and give the same `name` here, share one `max_memory`.
    pub fn cap_name(mut self, name: &str) -> Self {
        self.spec.cap_name = name.to_owned();
        self
    }

    /// Sends rows and their gradients as `F16` or `BF16`, which halves the traffic. The servers
    /// still keep, sum and update them in f32.
    pub fn wire(mut self, wire: DType) -> Self {
        self.wire = wire;
        self
    }

    /// Creates the table on the servers, or checks that the one there is the same. Running servers
    /// refuse a table with an optimizer while another job has it.
    pub fn build(self) -> Result<Table> {
        let Self { job, spec, optimizer, wire, expects_load } = self;
        let state = job.state.clone();
        state.monitor().check_running("a table's declaration")?;
        if let Some(optimizer) = optimizer {
            optimizer.check(&spec.name)?;
        }
        let wire = wire::precision(wire, &spec.name)?;
        state.expects_load.fetch_or(expects_load, Relaxed);
        let Listed { state: found, loss, .. } =
            state.monitor().wait(&state.client().declare(spec.clone()))?;
        if let Some(lost) = loss {
            state.lost_rows.lock().insert(spec.name.clone(), Error::from_client(lost));
            if !state.expects_load.load(Relaxed) {
                state.check_no_rows_are_lost()?;
            }
        }
        state.worker.plan.lock().add_table(&spec)?;
        let spec = Arc::new(spec);
        state.tables.lock().push(spec.clone());
        let proto::TableState { rows, steps, is_empty, saved_in, disk, .. } = found;
        let when_declared =
            Arc::new(TableState { rows, steps, is_empty, saved_in: saved_in.map(Into::into) });
        Ok(Table {
            state,
            spec,
            optimizer: Arc::new(Mutex::new(optimizer)),
            wire,
            when_declared,
            spills: disk.is_some(),
            is_gone: Arc::default(),
        })
    }
}

impl fmt::Debug for TableBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TableBuilder({:?}, width {})", self.spec.name, self.spec.width)
    }
}
