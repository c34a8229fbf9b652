//! The rounds of a rank's optimizers, and the look-ups that travel with them.
//!
//! A held round is kept here, so that an interrupt in Python cannot lose track of it.

use std::collections::HashMap;

use pyo3::prelude::*;
use rowferry::framework::{HeldRound, PrefetchQueue, Round, RowGradient};
use rowferry::{Job, Norms, Result};

use crate::table::Table;

/// A table, the factor of its gradient, and the magnitude that the merged gradient is clamped to.
pub(crate) type Update = (Py<Table>, f32, Option<f32>);

#[derive(Default)]
pub(crate) struct Rounds {
    pub prefetches: PrefetchQueue,
    /// By optimizer.
    held: HashMap<String, HeldRound>,
}

impl Rounds {
    /// A round with these updates. Gradients that are still held are dropped first.
    fn begin(&mut self, job: &Job, optimizer: &str, updates: &[Update]) -> Result<Round> {
        if let Some(held) = self.held.remove(optimizer) {
            held.commit(None)?;
        }
        // All ranks count alike, since each has scaled its gradients by its own weight.
        let mut round = job.round(optimizer, 1.0)?;
        for (table, factor, limit) in updates {
            let table = table.get();
            table.gradient.lock().add_to(&mut round, *factor)?;
            if let Some(limit) = *limit {
                round.add(RowGradient::limit(&table.table, limit)?)?;
            }
        }
        Ok(round)
    }

    pub(crate) fn send(&mut self, job: &Job, optimizer: &str, updates: &[Update]) -> Result<()> {
        let mut round = self.begin(job, optimizer, updates)?;
        self.prefetches.refetch(|ids| round.prefetch(ids))?;
        round.send()
    }

    /// Has the shards merge and hold the updates, and returns the norms of each.
    pub(crate) fn hold(
        &mut self,
        job: &Job,
        optimizer: &str,
        updates: &[Update],
    ) -> Result<Vec<Norms>> {
        let held = self.begin(job, optimizer, updates)?.hold_with_norms()?;
        let norms =
            updates.iter().filter_map(|(table, ..)| held.norms(&table.get().table)).collect();
        self.held.insert(optimizer.to_owned(), held);
        Ok(norms)
    }

    /// Applies the held gradients times `scale`, and says whether there were any.
    pub(crate) fn commit(&mut self, optimizer: &str, scale: f32) -> Result<bool> {
        let Some(mut held) = self.held.remove(optimizer) else { return Ok(false) };
        self.prefetches.refetch(|ids| held.prefetch(ids))?;
        held.commit(Some(scale)).map(|()| true)
    }
}
