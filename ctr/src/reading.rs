//! Reads a data set with all ranks of a job, and reports on its columns.

use std::cell::RefCell;

use rowferry::{Group, Job};
use rowferry_dataset::{Dataset, Field, FieldKind, Peers, Rates, Source, Worker};
use serde::Serialize;

use crate::error::Result;

/// A collective call, in which the ranks of each host share the parsing.
pub fn open_dataset(job: &Job, source: &Source) -> Result<Dataset> {
    let ranks = Ranks { group: job.named("reading the data"), failure: RefCell::default() };
    let data = Dataset::open(source, &ranks);
    // The job's own error says whether a restart can help.
    match ranks.failure.into_inner() {
        Some(error) => Err(error.into()),
        None => Ok(data?),
    }
}

struct Ranks {
    group: Group,
    failure: RefCell<Option<rowferry::Error>>,
}

impl Peers for Ranks {
    fn worker(&self) -> Worker {
        Worker { rank: self.group.rank(), world_size: self.group.size() }
    }

    /// Collectives carry numbers, so the bytes go in words, after their count.
    fn allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let mut words = vec![0; 1 + bytes.len().div_ceil(size_of::<i64>())];
        words[0] = bytes.len() as i64;
        bytemuck::cast_slice_mut(&mut words[1..])[..bytes.len()].copy_from_slice(bytes);
        let unpack =
            |words: &Vec<i64>| bytemuck::cast_slice(&words[1..])[..words[0] as usize].to_vec();
        match self.group.allgather(&words) {
            Ok(all) => Ok(all.iter().map(unpack).collect()),
            Err(error) => Err(self.failure.borrow_mut().get_or_insert(error).to_string()),
        }
    }
}

/// One column, as `--json` has it.
#[derive(Clone, Debug, Serialize)]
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
}

impl FieldReport {
    pub(crate) fn new(field: &Field, rates: Option<Rates>) -> FieldReport {
        FieldReport {
            name: field.name().to_owned(),
            kind: field.kind(),
            unseen: rates.map(|rates| rates.unseen),
            empty: rates.map(|rates| rates.empty),
            new: None,
        }
    }
}
