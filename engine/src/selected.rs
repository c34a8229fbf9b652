//! A prefetch in two halves, so that another thread can do the first ahead of time.

use rowferry_pserver::Lookup;

use crate::{Prefetch, Result, Step, Table};

/// A batch's ids, deduplicated and grouped by shard, whose rows nobody has asked for yet.
pub struct Selected {
    table: Table,
    lookup: Lookup,
    prefetch: Prefetch,
}

impl Selected {
    /// Does the part of a prefetch that needs no server.
    pub fn new(table: &Table, ids: &[u64]) -> Result<Self> {
        let (lookup, prefetch) = table.prepare(&table.core, ids)?;
        Ok(Self { table: table.clone(), lookup, prefetch })
    }

    /// The rest of [`Table::prefetch`].
    pub fn prefetch(self) -> Result<Prefetch> {
        self.table.core.check_alive("a prefetch")?;
        self.table.core.client.prefetch(vec![self.lookup]);
        Ok(self.prefetch)
    }

    /// The rest of [`Step::prefetch`].
    pub fn prefetch_after(self, step: &mut Step<'_>) -> Prefetch {
        step.carry(self.lookup, self.prefetch)
    }
}
