//! Ids that the program has announced, so that their rows come in one call and ahead of time.
//!
//! A wish rides on the next round that changes rows. If a module asks before that, all waiting
//! wishes are fetched at once. Rows from before a round are never used after it.

use std::collections::VecDeque;

use rowferry::{Job, Prefetch, Result, Rows, Table};

/// A wish that has outlived this many rounds was a mistake, and is dropped.
const MOST_ROUNDS: u32 = 4;
/// Without rounds, as in evaluation, a table's oldest wish makes room for the next.
const MOST_PER_TABLE: usize = 16;

struct Wish {
    table: Table,
    ids: Vec<u64>,
    fetch: Option<Prefetch>,
    rounds: u32,
}

#[derive(Default)]
pub(crate) struct Wishes(VecDeque<Wish>);

impl Wishes {
    pub(crate) fn add(&mut self, table: &Table, ids: &[u64]) {
        let mut own = (0..self.0.len()).rev().filter(|&at| self.0[at].table.name() == table.name());
        own.nth(MOST_PER_TABLE - 1).and_then(|oldest| self.0.remove(oldest));
        self.0.push_back(Wish { table: table.clone(), ids: ids.to_vec(), fetch: None, rounds: 0 });
    }

    /// Has `call` fetch the rows of all wishes that have none.
    fn fetch(
        &mut self,
        call: impl FnOnce(&[(&Table, &[u64])]) -> Result<Vec<Prefetch>>,
    ) -> Result<()> {
        let waiting = self.0.iter().filter(|wish| wish.fetch.is_none());
        let fetches = call(&waiting.map(|wish| (&wish.table, &wish.ids[..])).collect::<Vec<_>>())?;
        let waiting = self.0.iter_mut().filter(|wish| wish.fetch.is_none());
        waiting.zip(fetches).for_each(|(wish, fetch)| wish.fetch = Some(fetch));
        Ok(())
    }

    /// Has `round`, which changes rows, fetch all wishes anew.
    pub(crate) fn ride(
        &mut self,
        round: impl FnOnce(&[(&Table, &[u64])]) -> Result<Vec<Prefetch>>,
    ) -> Result<()> {
        self.0.iter_mut().for_each(|wish| (wish.fetch, wish.rounds) = (None, wish.rounds + 1));
        self.0.retain(|wish| wish.rounds <= MOST_ROUNDS);
        self.fetch(round)
    }

    /// The rows of `ids`, whether or not they were wished for.
    pub(crate) fn take(&mut self, job: &Job, table: &Table, ids: &[u64]) -> Result<Rows> {
        let found =
            self.0.iter().position(|wish| wish.table.name() == table.name() && wish.ids == ids);
        if found.is_some_and(|at| self.0[at].fetch.is_none()) {
            self.fetch(|lookups| job.prefetch(lookups))?;
        }
        let fetch = found.and_then(|at| self.0.remove(at)?.fetch);
        fetch.map_or_else(|| table.prefetch(ids), Ok)?.wait()
    }
}
