//! The training loop.

use rowferry::{Dense, Job, Prefetch, Rows};

use super::history::{Phase, Recorder};
use crate::data::{Batch, Batches};
use crate::error::Result;
use crate::network::{Network, input};

/// Takes a step for each batch. `after_step` gets this rank's loss, if any of its examples counted.
pub(super) fn fit(
    job: &Job,
    network: &mut Network,
    mut batches: Batches<'_>,
    recorder: &mut Recorder,
    mut after_step: impl FnMut(Option<f32>, &[Dense]) -> Result<()>,
) -> Result<()> {
    let Some(mut batch) = batches.next().transpose()? else { return Ok(()) };
    let mut fetching = network.table.prefetch(&batch.ids)?;
    loop {
        // Read while the servers are still applying the last step.
        let next = batches.next().transpose()?;
        recorder.lap(Phase::Read);
        let (rows, next_ids) = (fetching.wait()?, next.as_ref().map_or(&[][..], |next| &next.ids));
        recorder.lap(Phase::WaitForRows);
        let loss;
        (loss, fetching) = step(job, network, &batch, &rows, next_ids, recorder)?;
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
    next_ids: &[u64],
    recorder: &mut Recorder,
) -> Result<(Option<f32>, Prefetch)> {
    let (input, weight) = (input(batch, rows), batch.weights.iter().copied().map(f64::from).sum());
    network.forward(&input);
    let Network { model, table, layers } = network;
    let loss = model.loss(&batch.labels, &batch.weights);
    recorder.lap(Phase::Forward);
    let mut step = job.step(weight)?;
    for (number, layer) in layers.iter_mut().enumerate().rev() {
        step.dense(layer, |weights, gradient| {
            model.backward_layer(number, &input, weights, gradient)
        })?;
    }
    step.distinct_rows(rows, |gradient| model.backward_rows(&input, gradient))?;
    recorder.lap(Phase::Backward);
    let next = step.prefetch(table, next_ids)?;
    step.commit(loss)?;
    recorder.lap(Phase::Update);
    recorder.stepped(loss, weight);
    Ok(((weight > 0.0).then_some(loss), next))
}
