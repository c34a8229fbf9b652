//! Removing a table while its job goes on.

use std::sync::atomic::Ordering::Relaxed;

use super::handle::Table;
use crate::Result;
use crate::job::Job;

impl Job {
    /// Removes a table and its rows, also from running servers, and frees its name. This is a
    /// collective call, to be made between steps. Clones of the handle fail from then on.
    pub fn drop_table(&self, table: &Table) -> Result<()> {
        table.check_owner(&self.state)?;
        table.check_exists()?;
        self.state.wait_for_last_round()?;
        let group = self.named(&format!("the drop of {}", table.name()));
        group.barrier()?;
        let remove = || self.state.client().drop_own_table(table.name(), false);
        group.by_first_rank(|| self.state.monitor().wait(&remove()))?;
        table.forget();
        Ok(())
    }
}

impl Table {
    /// Says that this rank will not use the table again. The job's own shards remove it once all ranks
    /// have, and running servers keep it. This waits for nothing, so a garbage collector may call it.
    pub fn release(&self) {
        let is_connected = self.state.worker.plan.lock().is_connected();
        if !is_connected && self.check_exists().is_ok() && !self.state.monitor().has_ended() {
            drop(self.state.client().drop_own_table(self.name(), true));
            self.forget();
        }
    }

    fn forget(&self) {
        self.is_gone.store(true, Relaxed);
        self.state.tables.lock().retain(|table| table.name != self.name());
        self.state.lost_rows.lock().remove(self.name());
        self.state.worker.plan.lock().remove_table(self.name());
    }
}
