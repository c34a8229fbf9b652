//! The training loop.

use std::sync::mpsc::Receiver;

use rowferry::{Dense, Job, Prefetch, PreparedIds, Rows};
use rowferry_dataset::Batch;

use super::loader::LoadedBatch;
use super::recorder::Recorder;
use crate::error::Result;
use crate::folder::history::Phase;
use crate::network::{Network, input};

/// Takes a step for each batch. `after_step` gets this rank's loss, if any of its examples counted.
pub(super) fn fit(
    job: &Job,
    network: &mut Network,
    loader: Receiver<Result<LoadedBatch>>,
    recorder: &mut Recorder,
    mut after_step: impl FnMut(Option<f32>, &[Dense]) -> Result<()>,
) -> Result<()> {
    // This waits only for the file, as a read on this thread would.
    let take = || rowferry_timeline::wait("a batch", || loader.recv()).ok().transpose();
    let Some((mut batch, ids)) = take()? else { return Ok(()) };
    let mut fetching = ids.prefetch()?;
    loop {
        let (next, ids) = take()?.unzip();
        recorder.lap(Phase::Read);
        let rows = fetching.wait()?;
        recorder.lap(Phase::WaitForRows);
        let ids = ids.map_or_else(|| network.table.prepare(&[]), Ok)?;
        let loss;
        (loss, fetching) = step(job, network, &batch, &rows, ids, recorder)?;
        after_step(loss, &network.layers)?;
        recorder.lap(Phase::Save);
        match next {
            Some(next) => batch = next,
            None => return Ok(fetching.wait().map(drop)?),
        }
    }
}

/// Returns the loss, and the rows of the next batch.
fn step(
    job: &Job,
    network: &mut Network,
    batch: &Batch,
    rows: &Rows,
    next: PreparedIds,
    recorder: &mut Recorder,
) -> Result<(Option<f32>, Prefetch)> {
    let input = input(batch, rows);
    let weight = batch.weights.iter().copied().map(f64::from).sum();
    network.forward(&input);
    let Network { model, layers, .. } = network;
    let loss = model.loss(&batch.labels, &batch.weights);
    recorder.lap(Phase::Forward);
    let mut step = job.step(weight)?;
    let (first, later) = layers.split_first_mut().expect("a model has a layer");
    for (number, layer) in later.iter_mut().enumerate().rev() {
        step.dense(layer, |weights, gradient| model.backward_layer(number + 1, weights, gradient))?;
    }
    step.dense_and_rows(first, rows, |weights, gradient, row_gradients| {
        model.backward_first(&input, weights, gradient, row_gradients)
    })?;
    recorder.lap(Phase::Backward);
    let next = step.prefetch_prepared(next)?;
    step.commit(loss)?;
    recorder.lap(Phase::Update);
    recorder.record_step(loss, weight);
    Ok(((weight > 0.0).then_some(loss), next))
}
