//! Scores held-out rows, and finds out what the model makes of each column.

use rowferry::Job;
use rowferry_dataset::{Batch, Batches, Dataset};
use rowferry_kernels::mix64;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::metrics::{Accumulator, Evaluation, Scores};
use crate::model::Input;
use crate::network::{Network, input};
use crate::reading::FieldReport;

/// The examples that one rank scores at a time.
const BATCH: usize = 2048;
/// Importance takes one pass over a sample for each column. These bound the sample, and all passes.
const SAMPLE_ROWS: std::ops::Range<usize> = 256..4096;
const SHUFFLED_ROWS: usize = 1 << 17;

/// What the test rows have shown of the model. Rank 0 alone finds the last two fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub scores: Scores,
    pub roc: Vec<[f64; 2]>,
    pub calibration: Vec<[f64; 2]>,
    pub fields: Vec<FieldReport>,
    pub warnings: Vec<String>,
}

impl Outcome {
    /// Gives all ranks that of rank 0, if any of them may have to save it.
    pub(super) fn shared(self, job: &Job) -> Result<Outcome> {
        if !job.can_be_rescued() {
            return Ok(self);
        }
        let own = serde_json::to_vec(&self).unwrap_or_default();
        let first = job.named("the outcome").bytes_of_first_rank(&own)?;
        Ok(serde_json::from_slice(&first).unwrap_or(self))
    }
}

/// Scores the rows of all ranks. `batches` gets the size of a global batch.
pub(super) fn evaluate<'a>(
    job: &Job,
    network: &mut Network,
    batches: impl FnOnce(usize) -> Batches<'a>,
) -> Result<Evaluation> {
    let mut own = Accumulator::default();
    for batch in batches(BATCH * job.size()) {
        let batch = batch?;
        own.add(network.logits(&batch)?, &batch.labels, &batch.weights);
    }
    let gathered = job.named("scores").allgather(&own.into_state())?;
    let mut all = Accumulator::default();
    for state in gathered.iter() {
        all.add_state(state);
    }
    all.finish().check_finite()
}

/// For each field, the AUC that some test rows lose if it is shuffled among them.
pub(super) fn importances(network: &mut Network, data: &Dataset) -> Result<Vec<Option<f64>>> {
    let fields = data.fields().len();
    let singles = data.columns().single_fields();
    let batch =
        data.test_sample((SHUFFLED_ROWS / fields).clamp(SAMPLE_ROWS.start, SAMPLE_ROWS.end))?;
    let rows = network.table.prefetch(&batch.ids)?.wait()?;
    let whole = input(&batch, &rows);
    let mut auc = |input: &Input<'_>| {
        let mut accumulator = Accumulator::default();
        accumulator.add(network.forward(input), &batch.labels, &batch.weights);
        accumulator.finish().scores().auc
    };
    let Some(unshuffled) = auc(&whole) else { return Ok(vec![None; fields]) };
    let mut donors = Vec::from_iter(0..whole.examples);
    donors.sort_by_key(|&example| mix64(example as u64));
    let importance = |field| {
        let (index, offsets) = shuffled(&batch, whole.index, [singles, fields], field, &donors);
        Some(unshuffled - auc(&Input { index: &index, bag_offsets: &offsets, ..whole })?)
    };
    Ok((0..fields).map(importance).collect())
}

/// The index and the bags' offsets of a batch in which each example has its donor's `field`.
fn shuffled(
    batch: &Batch,
    index: &[u32],
    [singles, fields]: [usize; 2],
    field: usize,
    donors: &[usize],
) -> (Vec<u32>, Vec<usize>) {
    let (single_rows, members) = index.split_at(donors.len() * singles);
    let mut index = single_rows.to_vec();
    let mut offsets = vec![0];
    for (example, &donor) in donors.iter().enumerate() {
        if field < singles {
            index[example * singles + field] = single_rows[donor * singles + field];
        }
        for list in singles..fields {
            let bag =
                if list == field { donor } else { example } * (fields - singles) + list - singles;
            index.extend(&members[batch.bag_offsets[bag]..batch.bag_offsets[bag + 1]]);
            offsets.push(index.len() - single_rows.len());
        }
    }
    (index, offsets)
}
