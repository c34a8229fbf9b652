//! An increment's weights in memory, with which a table that is being read moves on all at once.

use std::io;

use parking_lot::Mutex;
use rowferry_kernels::Executor;

use super::rows::Table;
use crate::file::Source;

/// What one checkpoint has changed, read and checked.
pub struct Increment {
    removed: Vec<u64>,
    /// Ids, their weights, and the steps that touched them.
    parts: Vec<(Vec<u64>, Vec<f32>, Vec<u32>)>,
    steps: u64,
}

impl Increment {
    /// `sources` have no counts, and are of a table of this `width` whose idle rows do not move.
    pub fn read(
        sources: &[Source],
        width: usize,
        steps: u64,
        executor: &Executor,
    ) -> io::Result<Self> {
        let mut removed = Vec::new();
        let parts = Mutex::new(Vec::new());
        for source in sources {
            removed.extend(source.removed(0)?);
            source.stream(executor, |_, ids, values, touched| {
                let mut weights = Vec::with_capacity(ids.len() * width);
                for record in values.chunks(source.stride()) {
                    weights.extend_from_slice(&record[..width]);
                }
                let touched = touched[..ids.len().min(touched.len())].to_vec();
                parts.lock().push((ids.to_vec(), weights, touched));
                Ok(())
            })?;
        }
        Ok(Self { removed, parts: parts.into_inner(), steps })
    }
}

impl Table {
    /// For a table with no optimizer state. Only a lack of memory makes it fail.
    pub fn apply_increment(&mut self, increment: &Increment) -> io::Result<()> {
        self.fill(increment.steps, |[rows, _]| {
            rows.forget(&increment.removed, &Executor::serial());
            let mut parts = increment.parts.iter();
            parts.try_for_each(|(ids, weights, touched)| rows.restore(ids, weights, touched))
        })
    }
}
