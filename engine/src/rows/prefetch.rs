//! Asking the shards for rows.

use std::fmt;
use std::sync::{Arc, Weak};

use rowferry_pserver::{Fetched, Lookup, PendingCall};

use super::fetched::{RowPieces, Rows};
use super::prepared::PreparedIds;
use crate::job::{Job, JobState};
use crate::table::Table;
use crate::{Error, Result};

/// Rows that are being fetched in the background.
#[must_use = "the rows arrive through `wait`"]
pub struct Prefetch {
    ids: PreparedIds,
    pending: PendingCall<Fetched>,
    /// Alive until the round that will carry this look-up has been sent.
    unsent_round: Weak<()>,
    /// The most rounds that come before this look-up.
    rounds: u64,
}

impl Table {
    /// Starts to fetch the rows of `ids`, as they are after this rank's last committed step.
    ///
    /// This is no collective call, and it changes nothing: an id that was never updated reads as
    /// its initial value.
    pub fn prefetch(&self, ids: &[u64]) -> Result<Prefetch> {
        self.state.monitor().check_running("a prefetch")?;
        self.prepare(ids)?.prefetch()
    }
}

impl Job {
    /// Starts to fetch rows of several tables, in one call to each shard.
    pub fn prefetch(&self, lookups: &[(&Table, &[u64])]) -> Result<Vec<Prefetch>> {
        self.state.monitor().check_running("a prefetch")?;
        let prepared = lookups.iter().map(|(table, ids)| table.prepare(ids));
        PreparedIds::prefetch_all(&self.state, prepared.collect::<Result<_>>()?)
    }
}

impl PreparedIds {
    /// The rest of [`Table::prefetch`].
    pub fn prefetch(self) -> Result<Prefetch> {
        let state = self.table.state.clone();
        Ok(Self::prefetch_all(&state, vec![self])?.remove(0))
    }

    pub(crate) fn prefetch_all(state: &Arc<JobState>, all: Vec<Self>) -> Result<Vec<Prefetch>> {
        state.monitor().check_running("a prefetch")?;
        let rounds = state.monitor().waits().started().rounds;
        let start = |ids: Self| ids.start(state, Weak::new(), rounds);
        let (lookups, prefetches) = all.into_iter().map(start).collect::<Result<_>>()?;
        let client = state.client();
        if state.is_alone_on_its_core {
            let turn = state.monitor().wait_behind(rounds, &client.take_turn())?;
            client.prefetch_alone(turn, lookups);
        } else {
            client.prefetch(lookups);
        }
        Ok(prefetches)
    }

    /// The look-up for some call to carry, and the handle on its rows.
    pub(crate) fn start(
        self,
        state: &Arc<JobState>,
        unsent_round: Weak<()>,
        rounds: u64,
    ) -> Result<(Lookup, Prefetch)> {
        self.table.check_owner(state)?;
        state.check_no_rows_are_lost()?;
        let (lookup, pending) =
            Lookup::new(self.table.spec.clone(), self.selection.clone(), self.table.wire);
        Ok((lookup, Prefetch { ids: self, pending, unsent_round, rounds }))
    }
}

impl Prefetch {
    /// Waits for the rows.
    pub fn wait(self) -> Result<Rows> {
        let values = self.arrival()?.into_values().map_err(Error::from_client)?;
        Ok(Rows { ids: self.ids, values })
    }

    pub(crate) fn wait_for_pieces(self) -> Result<RowPieces> {
        let pieces = self.arrival()?.into_pieces().map_err(Error::from_client)?;
        Ok(RowPieces { ids: self.ids, pieces })
    }

    fn arrival(&self) -> Result<Fetched> {
        if self.unsent_round.strong_count() > 0 {
            return Err(Error::invalid(
                "rows from `Step::prefetch` exist only after that step's `commit`, and those from `Round::prefetch` after its `send`",
            ));
        }
        self.ids.table.state.monitor().wait_behind(self.rounds, &self.pending)
    }
}

impl fmt::Debug for Prefetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prefetch({} ids of {:?})", self.ids.selection.index().len(), self.ids.table)
    }
}
