//! One table of a shard: its declaration, its rows, and who may change them.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rowferry_table::{Spec, Table, shard_of};
use tonic::Status;

use super::lease::Lease;
use super::ownership::{Owner, Ownership, Refusal};
use super::restored::{CHANGED, Restored};
use super::standing::CopyStanding;
use super::tables::Catalog;
use crate::host::usable_memory;
use crate::proto::{self, Position, TableState};
use crate::protocol::history::History;

/// The longest wait for a silent holder to call again, or for its lease to expire.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(15);
const TAKEOVER_POLL: Duration = Duration::from_millis(20);

/// The declaration is outside the table's lock, so that requests can be checked without it.
pub(crate) struct Entry {
    pub spec: Spec,
    pub table: RwLock<Table>,
    /// Held while a checkpoint replaces the rows.
    pub loading: Mutex<()>,
    /// Never held while waiting for `table`.
    pub ownership: Mutex<Ownership>,
    /// As a job sent it. A later declaration may move its cap.
    pub declared: Mutex<proto::Table>,
    pub history: Mutex<History>,
    pub standing: Mutex<CopyStanding>,
    /// Its file in the snapshot that the server started from, if it has one.
    pub restored: Mutex<Option<Restored>>,
    /// The workers of its job that have given it up.
    pub released_by: Mutex<BTreeSet<u32>>,
    /// Whether a memory cap or a disk may refuse a round.
    pub may_refuse: bool,
    pub position: Position,
    /// The tables of the server's second replica, if this is of its first.
    pub beside: Arc<OnceLock<Arc<Catalog>>>,
}

/// The message for an id past a table's height. A negative i64 is shown as such.
pub fn out_of_range(table: &str, id: u64, height: u64) -> String {
    format!("table {table:?} has ids 0 to {}, and no id {}", height - 1, id as i64)
}

impl Entry {
    pub(crate) fn name(&self) -> &str {
        &self.spec.name
    }

    pub(crate) fn move_cap(&self, bytes: u64) {
        self.table.write().move_cap(bytes);
        self.declared.lock().max_bytes = Some(bytes);
    }

    /// The status for an error of the table or its store.
    pub(crate) fn failed(&self, why: io::Error) -> Status {
        let name = self.name();
        if why.kind() == io::ErrorKind::OutOfMemory {
            return Status::resource_exhausted(format!("table {name:?} cannot grow: {why}"));
        }
        Status::internal(format!(
            "table {name:?} cannot reach its rows: {why}; check the server's storage"
        ))
    }

    /// The rows, unless a load has left them incomplete just now.
    pub(crate) fn read(&self) -> Result<RwLockReadGuard<'_, Table>, Status> {
        let table = self.table.read();
        self.check_is_not_loading().map(|()| table)
    }

    pub(crate) fn check_is_not_loading(&self) -> Result<(), Status> {
        if self.loading.is_locked() {
            let why = format!("table {:?} is being loaded from a checkpoint", self.name());
            return Err(Status::unavailable(why));
        }
        Ok(())
    }

    /// Refuses a pass over all ids of a table that is only possible because few of them are stored.
    pub(crate) fn check_pass(&self, table: &Table) -> Result<(), Status> {
        static MEMORY: LazyLock<u64> = LazyLock::new(usable_memory);
        let bytes = table.bytes_of_unstored_rows();
        if bytes <= *MEMORY {
            return Ok(());
        }
        Err(Status::invalid_argument(format!(
            "table {:?} is too large for a pass over all of its ids, whose rows would take {bytes} \
             bytes on this shard; use AdamW's decay, penalise only a batch's rows, or add shards",
            self.name()
        )))
    }

    /// Refuses ids that this shard cannot hold.
    pub(crate) fn check_ids(&self, ids: &[u64]) -> Result<(), Status> {
        if let Some(height) = self.spec.height
            && let Some(&id) = ids.iter().find(|&&id| id >= height)
        {
            return Err(Status::out_of_range(out_of_range(self.name(), id, height)));
        }
        let shard = self.position.shard as usize;
        let shards = self.position.shards as usize;
        if shards > 1
            && let Some(&id) = ids.iter().find(|&&id| shard_of(id, shards) != shard)
        {
            let owner = shard_of(id, shards);
            return Err(Status::invalid_argument(format!(
                "id {id} belongs to shard {owner} of {shards}, but was sent to shard {shard}"
            )));
        }
        Ok(())
    }

    pub(crate) fn state(&self) -> TableState {
        let table = self.table.read();
        let holder = self.ownership.lock().other_user(None, Instant::now());
        let History { version, previous_version, is_stale, .. } = *self.history.lock();
        TableState {
            rows: table.stored_rows() as u64,
            bytes: table.bytes(),
            steps: table.steps(),
            is_empty: table.is_empty(),
            holder: holder.map(|holder| holder.name.clone()),
            saved_in: table.saved_in(),
            is_stale,
            version,
            previous_version,
            standing: Some(self.standing.lock().known),
            disk: table.disk_usage().map(Into::into),
        }
    }

    fn refused(&self, refusal: Refusal) -> Status {
        let why = format!("table {:?} {refusal}", self.name());
        match refusal {
            Refusal::MaybeHeld(_) => Status::already_exists(why),
            Refusal::Ended(_) => Status::failed_precondition(why),
        }
    }

    /// Gives the table to `job`, or with none, makes sure that no live job has it. A holder that was
    /// killed a moment ago still looks live, so this waits until it calls again or expires.
    pub(crate) async fn take(&self, job: Option<&Arc<Lease>>) -> Result<(), Status> {
        let start = Instant::now();
        let has_silent_user = || {
            let user = self.ownership.lock().other_user(job, Instant::now());
            user.is_some_and(|user| user.last_heard() < start)
        };
        while has_silent_user() && start.elapsed() < TAKEOVER_TIMEOUT {
            tokio::time::sleep(TAKEOVER_POLL).await;
        }
        self.ownership.lock().take(job, Instant::now()).map_err(|refusal| self.refused(refusal))
    }

    pub(crate) fn begin_change(&self, job: Option<&Arc<Lease>>) -> Result<(), Status> {
        let outcome = self.ownership.lock().change(self.name(), job, Instant::now());
        outcome.map_err(|refusal| self.refused(refusal))?;
        self.note_changer(job.map(|job| job.caller));
        self.mark_snapshot()
    }

    /// A server that comes back with this snapshot has lost something.
    pub(super) fn mark_snapshot(&self) -> Result<(), Status> {
        if let Some(restored) = &mut *self.restored.lock()
            && !restored.is_changed
        {
            restored.mark(CHANGED)?;
            restored.is_changed = true;
        }
        Ok(())
    }

    /// Comes before a step, after which the rows are `job`'s.
    pub(crate) fn begin_step(&self, job: &Arc<Lease>) -> Result<(), Status> {
        self.begin_change(Some(job))?;
        self.leave_second_behind(job)?;
        self.ownership.lock().adopt(job.caller.job).is_initial = false;
        self.history.lock().step(job.caller);
        Ok(())
    }

    /// Comes before a change of some rows, which does not make another run's unsaved rows `job`'s.
    pub(crate) fn begin_edit(
        &self,
        table: &Table,
        job: Option<&Arc<Lease>>,
        is_initial: bool,
    ) -> Result<(), Status> {
        self.check_is_not_loading()?;
        self.begin_change(job)?;
        job.map_or(Ok(()), |job| self.leave_second_behind(job))?;
        let is_free = table.is_empty() || table.saved_in().is_some();
        let mut ownership = self.ownership.lock();
        if let Some(job) = job.filter(|_| is_free) {
            ownership.adopt(job.caller.job).is_initial = table.is_empty();
        }
        if let Some(owner) = &mut ownership.owner {
            owner.is_initial &= is_initial;
        }
        Ok(())
    }

    /// Refuses to lose rows that are another run's and in no checkpoint.
    pub(crate) fn check_may_replace(&self, table: &Table, by: Owner) -> Result<(), Status> {
        let is_own = self.ownership.lock().may_replace(by);
        if is_own || table.is_empty() || table.saved_in().is_some() {
            return Ok(());
        }
        Err(Status::already_exists(format!(
            "table {:?} has {} rows of another run that are in no checkpoint, and a load would \
             replace them; use another table, keep them with `rowferry tables save`, or remove \
             them with `rowferry tables drop`",
            self.name(),
            table.stored_rows()
        )))
    }
}
