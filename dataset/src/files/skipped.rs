//! Counts and reports bad rows.

use serde::{Deserialize, Serialize};

use crate::error::DataError;

/// The rows that `--skip-bad-rows` has left out.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SkippedRows {
    pub rows: u64,
    first_causes: Vec<String>,
}

impl SkippedRows {
    pub(crate) const SHOWN: usize = 5;

    pub(crate) fn add(&mut self, error: &DataError) {
        self.rows += 1;
        if self.first_causes.len() < Self::SHOWN {
            self.first_causes.push(error.cause());
        }
    }

    pub(crate) fn append(&mut self, later: SkippedRows) {
        self.rows += later.rows;
        self.first_causes.extend(later.first_causes);
        self.first_causes.truncate(Self::SHOWN);
    }

    /// The count and the first causes, if there are any.
    pub fn report(&self) -> Option<String> {
        let rows = self.rows;
        let plural = if rows == 1 { "" } else { "s" };
        let which = if rows > Self::SHOWN as u64 { ", of which the first are" } else { "" };
        (rows > 0).then(|| {
            format!("skipped {rows} bad row{plural}{which}:\n  {}", self.first_causes.join("\n  "))
        })
    }
}
