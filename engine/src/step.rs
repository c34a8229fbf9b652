//! One synchronous update of dense weights and rows.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rowferry_kernels::{pool_backward, scatter_add};
use rowferry_pserver::{Contribution, Gradient, Lookup};

use crate::dense::Reduced;
use crate::{Bags, Dense, Error, HeldStep, Job, Pending, Prefetch, Result, Rows, Table};

/// All tables of a step share one sequence of rounds.
pub(crate) const OPTIMIZER: &str = "";

/// Collects one rank's gradients. Nothing changes until [`commit`](Self::commit).
///
/// Every rank must commit every step, and pass the same [`Dense`] variables in the same order.
/// Which rows and tables a rank touches is its own affair.
#[must_use = "a step changes nothing until it is committed"]
pub struct Step<'a> {
    job: &'a Job,
    weight: f64,
    dense: Vec<(&'a mut Dense, Pending<Reduced>)>,
    gradients: Vec<Gradient>,
    lookups: Vec<Lookup>,
    is_open: Arc<()>,
}

impl<'a> Step<'a> {
    pub(crate) fn new(job: &'a Job, weight: f64) -> Self {
        let (dense, gradients, lookups) = Default::default();
        Self { job, weight, dense, gradients, lookups, is_open: Arc::new(()) }
    }

    /// Calls `backward(weights, gradient)` to fill in a gradient that starts as zeros, then starts
    /// its allreduce. Call this for the last layer first: that allreduce then runs while the
    /// earlier layers are computed.
    pub fn dense(
        &mut self,
        dense: &'a mut Dense,
        backward: impl FnOnce(&[f32], &mut [f32]),
    ) -> Result<()> {
        if !Arc::ptr_eq(&dense.core, &self.job.core) {
            return Err(Error::invalid(format!("{dense:?} belongs to another job")));
        }
        let reducing = dense.reduce(self.weight, backward).map_err(|e| self.job.core.fail(e))?;
        self.dense.push((dense, reducing));
        Ok(())
    }

    /// Adds one gradient row for each id that `rows` was fetched for. Repeated ids add up.
    pub fn rows(&mut self, rows: &Rows, gradient: &[f32]) -> Result<()> {
        rows.table.check_length("gradient", gradient, rows.len())?;
        let (executor, width) = (rows.table.core.pool.executor(), rows.table.width());
        self.distinct_rows(rows, |merged| {
            executor.by_target(
                (gradient, width),
                rows.index(),
                (merged, width),
                |rows, index, sums| scatter_add(rows, width, index, 1.0, sums),
            )
        })
    }

    /// Adds one gradient row for each bag, as [`Rows::pool`] made them.
    pub fn pooled_rows(&mut self, rows: &Rows, bags: &Bags<'_>, gradient: &[f32]) -> Result<()> {
        rows.check_are_for(bags)?;
        rows.table.check_length("gradient", gradient, bags.count())?;
        self.distinct_rows(rows, |merged| {
            pool_backward(gradient, rows.table.width(), rows.index(), bags.bagging(), merged)
        })
    }

    /// Calls `backward` to fill in a gradient that starts as zeros and is laid out like
    /// [`Rows::distinct_values`]. This saves a pass when the model merges repeats anyway.
    pub fn distinct_rows(&mut self, rows: &Rows, backward: impl FnOnce(&mut [f32])) -> Result<()> {
        let table = &rows.table;
        table.check_owner(&self.job.core)?;
        table.optimizer_for_step()?;
        let mut gradient =
            table.core.pool.executor().zeros(rows.distinct_ids().len(), table.width());
        backward(&mut gradient);
        if self.weight > 0.0 {
            self.gradients.push(rows.gradient(gradient)?);
        }
        Ok(())
    }

    /// Asks for the next batch's rows as they are after this step. The ids travel with the
    /// gradients, which saves a round trip. Wait for the rows after `commit`.
    pub fn prefetch(&mut self, table: &Table, ids: &[u64]) -> Result<Prefetch> {
        let (lookup, prefetch) = table.prepare(&self.job.core, ids)?;
        Ok(self.carry(lookup, prefetch))
    }

    pub(crate) fn carry(&mut self, lookup: Lookup, mut prefetch: Prefetch) -> Prefetch {
        prefetch.open_step = Arc::downgrade(&self.is_open);
        prefetch.ride();
        self.lookups.push(lookup);
        prefetch
    }

    /// Sends the row gradients and updates the dense weights. The servers update the rows in the
    /// background, and every later prefetch sees that update.
    ///
    /// A `loss` or a gradient that is not finite ends the job before any row changes.
    pub fn commit(self, loss: f32) -> Result<()> {
        self.check_loss(loss)?;
        let Self { job, weight, dense, gradients, lookups, .. } = self;
        if job.core.plan.lock().has_tables() {
            let contribution = Contribution { optimizer: OPTIMIZER.to_owned(), weight, gradients };
            job.core.end_round(OPTIMIZER, |client| client.send(contribution, lookups))?;
        }
        for (dense, reducing) in dense {
            dense.update(reducing.wait()?, Some(1.0));
        }
        job.core.is_in_step.store(false, Relaxed);
        Ok(())
    }

    /// Merges all ranks' gradients and holds them, so that their norm can decide what
    /// happens. This costs one more round trip than [`commit`](Self::commit).
    pub fn hold(self, loss: f32) -> Result<HeldStep<'a>> {
        self.check_loss(loss)?;
        let Self { job, weight, dense, gradients, lookups, is_open } = self;
        let has_tables = job.core.plan.lock().has_tables();
        let contribution = Contribution { optimizer: OPTIMIZER.to_owned(), weight, gradients };
        let row_squares = if has_tables { Some(job.core.hold(contribution)?) } else { None };
        let dense = dense.into_iter().map(|(dense, reducing)| Ok((dense, reducing.wait()?)));
        Ok(HeldStep {
            job,
            dense: dense.collect::<Result<_>>()?,
            row_squares,
            lookups,
            _is_open: is_open,
        })
    }

    fn check_loss(&self, loss: f32) -> Result<()> {
        self.job.core.check_alive("a step")?;
        if self.weight > 0.0 && !loss.is_finite() {
            return Err(self.job.core.fail(Error::non_finite("the loss", loss)));
        }
        Ok(())
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step(weight {})", self.weight)
    }
}
