//! Scores by the values of a column: `eval --group-by` and `--slice`.

use std::collections::BTreeMap;

use rowferry_dataset::Chunk;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::metrics::{Accumulator, Scores};

/// Each slice keeps its own predictions, and takes a line of the output.
const MAX_SLICES: usize = 1000;

/// The rows so far. Their kept cells are those of [`Breakdown::columns`].
#[derive(Default)]
pub struct Breakdown {
    group_by: Option<String>,
    grouped: Vec<GroupedRow>,
    /// For each column, its values.
    slices: Vec<(String, BTreeMap<String, Accumulator>)>,
}

struct GroupedRow {
    group: u64,
    logit: f32,
    /// Negative for a negative row.
    signed_weight: f32,
}

/// docs/models.md says what the fields mean.
#[derive(Serialize)]
pub struct GroupScores {
    pub column: String,
    pub auc: Option<f64>,
    pub weighted_auc: Option<f64>,
    pub groups: u64,
    pub groups_without_auc: u64,
}

#[derive(Serialize)]
pub struct Slice {
    pub column: String,
    pub value: String,
    #[serde(flatten)]
    pub scores: Scores,
}

impl Breakdown {
    pub fn new(group_by: Option<String>, slices: &[String]) -> Breakdown {
        let slices = slices.iter().map(|column| (column.clone(), BTreeMap::new())).collect();
        Breakdown { group_by, grouped: Vec::new(), slices }
    }

    /// The columns that a scan must keep, each after its flag.
    pub fn columns(&self) -> Vec<(&'static str, String)> {
        let slices = self.slices.iter().map(|(column, _)| ("--slice", column.clone()));
        slices.chain(self.group_by.clone().map(|column| ("--group-by", column))).collect()
    }

    pub(super) fn add(&mut self, chunk: &Chunk, logits: &[f32]) -> Result<()> {
        for (at, row) in chunk.rows.iter().filter(|row| row.is_good).enumerate() {
            let (logit, label, weight) =
                (logits[at], chunk.batch.labels[at], chunk.batch.weights[at]);
            for ((column, values), cell) in self.slices.iter_mut().zip(&row.kept) {
                let value = String::from_utf8_lossy(cell.trim_ascii()).into_owned();
                values.entry(value).or_default().add(&[logit], &[label], &[weight]);
                if values.len() > MAX_SLICES {
                    return Err(Error::Refused(format!(
                        "--slice {column:?} has more than {MAX_SLICES} values; use --group-by, or a coarser column"
                    )));
                }
            }
            if let Some(cell) = row.kept.get(self.slices.len()) {
                let signed_weight = weight * (2.0 * label - 1.0);
                self.grouped.push(GroupedRow {
                    group: xxh3_64(cell.trim_ascii()),
                    logit,
                    signed_weight,
                });
            }
        }
        Ok(())
    }

    /// Within a column, the slice with the most rows comes first.
    pub fn finish(mut self) -> (Option<GroupScores>, Vec<Slice>) {
        let groups = self.group_by.map(|column| score_groups(column, &mut self.grouped));
        let mut slices = Vec::new();
        for (column, values) in self.slices {
            let start = slices.len();
            for (value, rows) in values {
                slices.push(Slice {
                    column: column.clone(),
                    value,
                    scores: rows.finish().scores(),
                });
            }
            slices[start..].sort_by_key(|slice| std::cmp::Reverse(slice.scores.test_rows));
        }
        (groups, slices)
    }
}

fn score_groups(column: String, rows: &mut [GroupedRow]) -> GroupScores {
    rows.sort_by_key(|row| row.group);
    let (mut groups, mut groups_without_auc) = (0, 0);
    let (mut sum, mut weighted_sum, mut total_weight) = (0.0, 0.0, 0.0);
    for group in rows.chunk_by(|a, b| a.group == b.group) {
        let mut accumulator = Accumulator::default();
        for &GroupedRow { logit, signed_weight, .. } in group {
            accumulator.add(&[logit], &[f32::from(signed_weight > 0.0)], &[signed_weight.abs()]);
        }
        let evaluation = accumulator.finish();
        let Some(auc) = evaluation.scores().auc else {
            groups_without_auc += 1;
            continue;
        };
        let weight = evaluation.weight[0] + evaluation.weight[1];
        groups += 1;
        sum += auc;
        weighted_sum += weight * auc;
        total_weight += weight;
    }
    GroupScores {
        column,
        auc: (groups > 0).then(|| sum / groups as f64),
        weighted_auc: (groups > 0).then(|| weighted_sum / total_weight),
        groups,
        groups_without_auc,
    }
}
