//! The training loop.

use std::sync::OnceLock;
use std::sync::mpsc::Receiver;

use rowferry::{Dense, Job, Prefetch, PreparedIds, ReduceOp, Rows};
use rowferry_dataset::Batch;
use rowferry_kernels::{mix64, scale};

use super::loader::LoadedBatch;
use super::rates::{Optimizers, Rates};
use super::recorder::Recorder;
use crate::error::Result;
use crate::folder::history::Phase;
use crate::model::{Input, Training, cross_entropy};
use crate::network::{Network, input};
use crate::settings::Settings;

/// Some steps in a row.
pub(super) struct Steps<'a> {
    pub job: &'a Job,
    pub network: &'a mut Network,
    pub recorder: &'a mut Recorder,
    pub settings: &'a Settings,
    pub rates: Rates,
    /// How many the run has taken.
    pub taken: u64,
}

impl Steps<'_> {
    /// Takes one for each batch. `after_step` gets this rank's loss, if any of its examples counted.
    pub(super) fn fit(
        mut self,
        loader: Receiver<Result<LoadedBatch>>,
        mut after_step: impl FnMut(Option<f32>, &[Dense]) -> Result<()>,
    ) -> Result<()> {
        // This waits only for the file, as a read on this thread would.
        let take = || rowferry_timeline::wait("a batch", || loader.recv()).ok().transpose();
        self.recorder.skip_lap();
        let Some((mut batch, ids)) = take()? else { return Ok(()) };
        let mut fetching = ids.prefetch()?;
        loop {
            let (next, ids) = take()?.unzip();
            ids.iter().for_each(PreparedIds::look_ahead);
            self.recorder.lap(Phase::Read);
            let rows = fetching.wait()?;
            self.recorder.lap(Phase::WaitForRows);
            let ids = ids.map_or_else(|| self.network.table.prepare(&[]), Ok)?;
            let loss;
            (loss, fetching) = self.step(&batch, &rows, ids)?;
            self.taken += 1;
            after_step(loss, &self.network.layers)?;
            self.recorder.lap(Phase::Save);
            match next {
                Some(next) => batch = next,
                None => return Ok(fetching.wait().map(drop)?),
            }
        }
    }

    /// Returns the loss, and the rows of the next batch.
    fn step(
        &mut self,
        batch: &Batch,
        rows: &Rows,
        next: PreparedIds,
    ) -> Result<(Option<f32>, Prefetch)> {
        let Optimizers { rows: of_rows, dense, row_scale } =
            self.rates.at(self.taken, self.settings);
        self.network.set_optimizers(of_rows, dense)?;
        let group = self.job.named("the model's sums");
        let failure = OnceLock::new();
        let allreduce = |values: &mut [f64]| {
            if let Err(error) = group.allreduce(values, ReduceOp::Sum) {
                failure.get_or_init(|| error);
            }
        };
        let check = || failure.get().cloned().map_or(Ok(()), Err);
        let training = Training {
            weights: &batch.weights,
            seed: mix64(mix64(self.settings.seed) ^ !self.taken),
            first_place: batch.first_place,
            allreduce: &allreduce,
        };
        let input = &Input { training: Some(training), ..input(batch, rows) };
        let weight = batch.weights.iter().copied().map(f64::from).sum();
        let mut errors = vec![0.0; input.examples];
        let loss =
            cross_entropy(self.network.forward(input), &batch.labels, &batch.weights, &mut errors);
        check()?;
        self.recorder.lap(Phase::Forward);
        let Network { model, layers, .. } = self.network;
        let mut step = self.job.step(weight)?;
        let (first, later) = layers.split_first_mut().expect("a model has a variable");
        for (number, layer) in later.iter_mut().enumerate().rev() {
            step.dense(layer, |values, gradient| {
                model.backward(number + 1, input, &errors, values, gradient)
            })?;
        }
        step.dense_and_rows(first, rows, |values, gradient, row_gradients| {
            model.backward_first(input, &errors, values, gradient, row_gradients);
            if row_scale != 1.0 {
                scale(row_gradients, row_scale);
            }
        })?;
        check()?;
        self.recorder.lap(Phase::Backward);
        let next = step.prefetch_prepared(next)?;
        step.commit(loss)?;
        self.recorder.lap(Phase::Update);
        self.recorder.record_step(loss, weight);
        Ok(((weight > 0.0).then_some(loss), next))
    }
}
