//! Reads a data set with all ranks of a job, and reports on its columns.

use std::cell::OnceCell;

use rowferry::{Group, Job};
use rowferry_dataset::{Dataset, Field, FieldKind, Peers, Rates, Source, Worker};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A collective call, in which the ranks of each host share the parsing. `stop_signal` is one too,
/// and is asked a few times a second.
pub fn open_dataset(
    job: &Job,
    source: &Source,
    stop_signal: &dyn Fn() -> Result<Option<i32>>,
) -> Result<Dataset> {
    let ranks =
        Ranks { group: job.named("reading the data"), stop_signal, failure: OnceCell::new() };
    let data = Dataset::open(source, &ranks);
    // The job's own error says whether a restart can help.
    match ranks.failure.into_inner() {
        Some(error) => Err(error),
        None => Ok(data?),
    }
}

struct Ranks<'a> {
    group: Group,
    stop_signal: &'a dyn Fn() -> Result<Option<i32>>,
    failure: OnceCell<Error>,
}

impl Ranks<'_> {
    /// Collectives carry numbers, so the bytes go in words, after their count.
    fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        // Ctrl-C also ends a pipe's writer, and what has come so far must not pass for the data.
        if let Some(signal) = (self.stop_signal)()? {
            return Err(Error::Stopped { step: None, signal });
        }
        let mut words = vec![0; 1 + bytes.len().div_ceil(size_of::<i64>())];
        words[0] = bytes.len() as i64;
        bytemuck::cast_slice_mut(&mut words[1..])[..bytes.len()].copy_from_slice(bytes);
        let unpack =
            |words: &Vec<i64>| bytemuck::cast_slice(&words[1..])[..words[0] as usize].to_vec();
        Ok(self.group.allgather(&words)?.iter().map(unpack).collect())
    }
}

impl Peers for Ranks<'_> {
    fn worker(&self) -> Worker {
        Worker { rank: self.group.rank(), world_size: self.group.size() }
    }

    fn allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        if let Some(error) = self.failure.get() {
            return Err(error.to_string());
        }
        self.exchange(bytes).map_err(|error| self.failure.get_or_init(|| error).to_string())
    }
}

/// One column, as `--json` has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FieldReport {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: FieldKind,
    /// The share of the scored rows whose value the model has no row for. None if no row was scored.
    pub unseen: Option<f64>,
    pub empty: Option<f64>,
    /// With `--init`, the share of the training rows whose value was new to that model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new: Option<f64>,
    /// With `--out`, the AUC that the test rows lose when this column is shuffled among them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub importance: Option<f64>,
}

impl FieldReport {
    pub(crate) fn new(field: &Field, rates: Option<Rates>) -> FieldReport {
        FieldReport {
            name: field.name().to_owned(),
            kind: field.kind(),
            unseen: rates.map(|rates| rates.unseen),
            empty: rates.map(|rates| rates.empty),
            new: None,
            importance: None,
        }
    }
}
