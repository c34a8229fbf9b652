//! A step that is still collecting its gradients.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::dense::{Dense, Reduction};
use super::held::HeldStep;
use super::round::Round;
use crate::job::Job;
use crate::rows::{Bags, Layout, Prefetch, PreparedIds, RowGradient, Rows};
use crate::table::Table;
use crate::{Error, Result};

/// Collects one rank's gradients. Nothing changes until [`commit`](Self::commit).
///
/// Every rank must commit every step, and pass the same [`Dense`] variables in the same order.
/// Which rows and tables a rank touches is its own affair. Passing a variable and ending the step are
/// collective calls, so all ranks must make them in the same order among their other ones.
#[must_use = "a step changes nothing until it is committed"]
pub struct Step<'a> {
    job: &'a Job,
    dense: Vec<(&'a mut Dense, Reduction)>,
    pub(crate) round: Round,
}

impl Job {
    /// Begins a step, in which this rank's gradients count with `weight`.
    ///
    /// The update uses Σ weight × gradient / Σ weight over the ranks. With mean gradients and the
    /// number of examples as the weight, that is the gradient of one process on the joined batch.
    /// A rank with no examples takes part with weight 0.
    pub fn step(&self, weight: f64) -> Result<Step<'_>> {
        // All tables of a step share one sequence of rounds.
        let round = self.round("", weight)?;
        if self.state.is_in_step.swap(true, Relaxed) {
            let error = Error::invalid("a step began before the last one was committed");
            return Err(self.state.monitor().fail(error));
        }
        self.show_plan();
        Ok(Step { job: self, dense: Vec::new(), round })
    }
}

impl<'a> Step<'a> {
    /// Calls `backward(weights, gradient)` to fill in a gradient that starts as zeros. Over shared
    /// memory, its allreduce is part of `commit`. Otherwise that starts at once, so call this for
    /// the last layer first: its allreduce then runs while the earlier layers are computed.
    pub fn dense(
        &mut self,
        dense: &'a mut Dense,
        backward: impl FnOnce(&[f32], &mut [f32]),
    ) -> Result<()> {
        if !Arc::ptr_eq(&dense.state, &self.job.state) {
            return Err(Error::invalid(format!("{dense:?} belongs to another job")));
        }
        let reducing = dense.reduce(self.round.weight, backward);
        let reducing = reducing.map_err(|error| self.job.state.monitor().fail(error))?;
        self.dense.push((dense, reducing));
        Ok(())
    }

    /// Adds one gradient row for each id that `rows` was fetched for. Repeated ids add up.
    pub fn rows(&mut self, rows: &Rows, gradient: &[f32]) -> Result<()> {
        self.round.add(rows.merge(Layout::Each, gradient)?)
    }

    /// Adds one gradient row for each bag, as [`Rows::pool`] made them.
    pub fn pooled_rows(&mut self, rows: &Rows, bags: &Bags<'_>, gradient: &[f32]) -> Result<()> {
        self.round.add(rows.merge(rows.layout_of(bags)?, gradient)?)
    }

    /// Calls `backward` to fill in a gradient that starts as zeros and is laid out like
    /// [`Rows::distinct_values`]. This saves a pass when the model merges repeats anyway.
    pub fn distinct_rows(&mut self, rows: &Rows, backward: impl FnOnce(&mut [f32])) -> Result<()> {
        self.round.check_trains(&rows.ids.table)?;
        let mut gradient = rows.zeros();
        backward(&mut gradient);
        self.round.add(rows.ids.gradient_of(gradient))
    }

    /// [`dense`](Self::dense) and [`distinct_rows`](Self::distinct_rows) at once, for a first layer
    /// that computes both: `backward(weights, gradient, row_gradients)`.
    pub fn dense_and_rows(
        &mut self,
        dense: &'a mut Dense,
        rows: &Rows,
        backward: impl FnOnce(&[f32], &mut [f32], &mut [f32]),
    ) -> Result<()> {
        self.round.check_trains(&rows.ids.table)?;
        let mut of_rows = rows.zeros();
        self.dense(dense, |weights, gradient| backward(weights, gradient, &mut of_rows))?;
        self.round.add(rows.ids.gradient_of(of_rows))
    }

    /// Adds the gradient of `l1 × Σ|w| + l2 / 2 × Σw²`, over all weights of `table` that
    /// [`Table::norms`] covers. The shards compute it, in a pass over their rows.
    pub fn penalty(&mut self, table: &Table, l1: f32, l2: f32) -> Result<()> {
        self.round.add(RowGradient::penalty(table, l1, l2)?)
    }

    /// Asks for the next batch's rows as they are after this step. The ids travel with the
    /// gradients, which saves a round trip. Wait for the rows after `commit`.
    pub fn prefetch(&mut self, table: &Table, ids: &[u64]) -> Result<Prefetch> {
        self.prefetch_prepared(table.prepare(ids)?)
    }

    /// Like [`prefetch`](Self::prefetch), for ids from [`Table::prepare`].
    pub fn prefetch_prepared(&mut self, ids: PreparedIds) -> Result<Prefetch> {
        self.round.prefetch(ids)
    }

    /// Sends the row gradients and updates the dense weights. The servers may update the rows in
    /// the background, and every later prefetch sees that update.
    ///
    /// A `loss` or a gradient that is not finite ends the job before any row changes.
    pub fn commit(mut self, loss: f32) -> Result<()> {
        if self.job.state.can_be_rescued {
            return self.hold(loss)?.apply(1.0);
        }
        self.prepare_to_end(loss)?;
        let mut round = self.has_tables().then_some(self.round);
        // In the background, the round runs beside the dense update.
        if let Some(round) = round.take_if(|round| !round.is_in_lockstep()) {
            round.send()?;
        }
        for (dense, reduction) in self.dense {
            dense.commit(reduction)?;
        }
        if let Some(round) = round {
            round.send()?;
        }
        self.job.state.is_in_step.store(false, Relaxed);
        Ok(())
    }

    /// Merges all ranks' gradients and holds them, so that their norm can decide what
    /// happens. This costs one more round trip than [`commit`](Self::commit).
    pub fn hold(mut self, loss: f32) -> Result<HeldStep<'a>> {
        self.prepare_to_end(loss)?;
        let round = if self.has_tables() { Some(self.round.hold()?) } else { None };
        let dense =
            self.dense.into_iter().map(|(dense, reduction)| Ok((dense, reduction.finish()?)));
        Ok(HeldStep { job: self.job, dense: dense.collect::<Result<_>>()?, round })
    }

    fn has_tables(&self) -> bool {
        !self.job.state.tables.lock().is_empty()
    }

    fn prepare_to_end(&mut self, loss: f32) -> Result<()> {
        self.job.state.monitor().check_running("a step")?;
        if self.round.weight > 0.0 && !loss.is_finite() {
            return Err(self.job.state.monitor().fail(Error::non_finite("the loss", loss)));
        }
        // With dense weights, the ranks meet here anyway.
        if !self.dense.is_empty() {
            self.round.run_in_lockstep(self.job);
        }
        Ok(())
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Step(weight {})", self.round.weight)
    }
}
