//! The account of `--skip-bad-rows`.

use super::error::DataError;

/// The rows that `--skip-bad-rows` has left out.
#[derive(Debug, Default)]
pub struct Skipped {
    /// How many.
    pub rows: u64,
    first_causes: Vec<String>,
}

impl Skipped {
    const SHOWN: usize = 5;

    pub(super) fn add(&mut self, error: &DataError) {
        self.rows += 1;
        self.first_causes.extend((self.first_causes.len() < Self::SHOWN).then(|| error.cause()));
    }

    /// The count and the first causes, if there are any.
    pub fn report(&self) -> Option<String> {
        let (rows, plural) = (self.rows, if self.rows == 1 { "" } else { "s" });
        let which = if rows > Self::SHOWN as u64 { ", of which the first are" } else { "" };
        (rows > 0).then(|| {
            format!("skipped {rows} bad row{plural}{which}:\n  {}", self.first_causes.join("\n  "))
        })
    }
}
