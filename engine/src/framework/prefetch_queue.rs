//! Ids that a program has announced, so that their rows come in one call and ahead of time.

use std::collections::VecDeque;

use crate::Result;
use crate::rows::{Prefetch, PreparedIds, RowPieces};
use crate::table::Table;

/// An entry that has outlived this many rounds was a mistake, and is dropped.
const MOST_ROUNDS: u32 = 4;
/// Without rounds, as in evaluation, a table's oldest entry makes room for the next.
const MOST_PER_TABLE: usize = 16;

#[derive(Debug)]
struct Entry {
    ids: Vec<u64>,
    prepared: PreparedIds,
    prefetch: Option<Prefetch>,
    rounds: u32,
}

/// The batches of ids that a model will look up soon, for the tables of one job.
///
/// They travel with the next round. If the model asks for one before that, all that are waiting are
/// fetched at once. Rows from before a round are never used after it.
#[derive(Debug, Default)]
pub struct PrefetchQueue(VecDeque<Entry>);

impl Entry {
    fn new(ids: Vec<u64>, prepared: PreparedIds) -> Self {
        Self { ids, prepared, prefetch: None, rounds: 0 }
    }

    fn has_table(&self) -> bool {
        self.prepared.table.check_exists().is_ok()
    }

    fn is_of(&self, table: &Table) -> bool {
        self.prepared.table.name() == table.name()
    }
}

impl PrefetchQueue {
    /// Announces a batch.
    pub fn push(&mut self, table: &Table, ids: &[u64]) -> Result<()> {
        let prepared = table.prepare(ids)?;
        prepared.look_ahead();
        let mut newest_first = (0..self.0.len()).rev().filter(|&at| self.0[at].is_of(table));
        if let Some(oldest) = newest_first.nth(MOST_PER_TABLE - 1) {
            self.0.remove(oldest);
        }
        self.0.push_back(Entry::new(ids.to_vec(), prepared));
        Ok(())
    }

    /// Drops a table's batches, whose rows may have been fetched before a change.
    pub fn forget(&mut self, table: &Table) {
        self.0.retain(|entry| !entry.is_of(table));
    }

    /// Asks for all batches anew. Call it before each round that changes rows, with its `prefetch`.
    pub fn refetch(
        &mut self,
        mut prefetch: impl FnMut(PreparedIds) -> Result<Prefetch>,
    ) -> Result<()> {
        self.0.retain(|entry| entry.rounds < MOST_ROUNDS && entry.has_table());
        for entry in &mut self.0 {
            entry.rounds += 1;
            entry.prefetch = Some(prefetch(entry.prepared.clone())?);
        }
        Ok(())
    }

    /// Waits for the rows of some batches, whether or not they were announced. Those that nobody has
    /// asked for yet come in one call to each shard.
    pub fn take(&mut self, batches: &[(&Table, &[u64])]) -> Result<Vec<RowPieces>> {
        self.0.retain(Entry::has_table);
        let mut taken = Vec::new();
        let mut needs_others = false;
        for &(table, ids) in batches {
            let at = self.0.iter().position(|entry| entry.is_of(table) && entry.ids == ids);
            taken.push(match at.and_then(|at| self.0.remove(at)) {
                Some(entry) => {
                    needs_others |= entry.prefetch.is_none();
                    entry
                }
                None => Entry::new(Vec::new(), table.prepare(ids)?),
            });
        }
        let others = self.0.iter_mut().filter(|_| needs_others);
        let waiting: Vec<_> =
            taken.iter_mut().chain(others).filter(|entry| entry.prefetch.is_none()).collect();
        if let Some(first) = waiting.first() {
            let ids = waiting.iter().map(|entry| entry.prepared.clone()).collect();
            let prefetches = PreparedIds::prefetch_all(&first.prepared.table.state, ids)?;
            for (entry, prefetch) in waiting.into_iter().zip(prefetches) {
                entry.prefetch = Some(prefetch);
            }
        }
        taken.into_iter().flat_map(|entry| entry.prefetch).map(Prefetch::wait_for_pieces).collect()
    }
}
