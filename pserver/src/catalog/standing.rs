//! Which of a table's two copies is the newer. `Standing` in the protocol explains the fields.

use tonic::Status;

use super::entry::Entry;
use super::lease::Lease;
use super::tables::Catalog;
use crate::proto::{Caller, GetStandingReply, SavedAs, Standing, TableState};

#[derive(Clone, Copy, Default)]
pub(crate) struct CopyStanding {
    pub known: Standing,
    /// The last job with replicas that declared the table.
    pub job: Option<Caller>,
}

impl GetStandingReply {
    /// The copy of higher rank is the one to go on with.
    pub(crate) fn rank(&self) -> u64 {
        self.standing.filter(|_| !self.is_stale).map_or(0, |standing| standing.term)
    }
}

impl TableState {
    pub(crate) fn rank(&self) -> u64 {
        GetStandingReply { standing: self.standing, is_stale: self.is_stale, version: 0 }.rank()
    }
}

impl Catalog {
    pub(crate) fn standing_of(&self, table: &str) -> GetStandingReply {
        let Ok(entry) = self.find(table) else { return GetStandingReply::default() };
        let standing = Some(entry.standing.lock().known);
        let history = entry.history.lock();
        GetStandingReply { standing, is_stale: history.is_stale, version: history.version }
    }
}

impl Entry {
    pub(crate) fn is_open_for(&self, job: Caller) -> bool {
        self.standing.lock().job == Some(job)
    }

    pub(crate) fn open(&self, job: Caller, term: u64, is_alone: bool) {
        let known = Standing { term, is_alone, ..Standing::default() };
        *self.standing.lock() = CopyStanding { known, job: Some(job) };
    }

    /// Comes before a change that the other copy does not get.
    pub(crate) fn go_alone(&self) {
        let known = &mut self.standing.lock().known;
        *known = Standing { term: known.term + 1, is_alone: true, ..Standing::default() };
    }

    pub(crate) fn saved_as(&self) -> SavedAs {
        let table = self.table.read();
        let layers = table.checkpoint.iter().cloned().map(Into::into).collect();
        SavedAs { table: self.name().to_owned(), version: self.history.lock().version, layers }
    }

    /// Takes what the other copy has said, if that was about just these rows.
    pub(crate) fn take_saved_as(&self, saved: &SavedAs) {
        if saved.table == self.name() {
            let mut table = self.table.write();
            if saved.version == self.history.lock().version {
                table.checkpoint = saved.layers.iter().cloned().map(Into::into).collect();
            }
        }
    }

    /// A job with one replica changes every server's own shard, and so outdates every second copy.
    pub(crate) fn leave_second_behind(&self, job: &Lease) -> Result<(), Status> {
        let beside = self.beside.get().filter(|_| !self.is_open_for(job.caller));
        let Some(second) = beside.and_then(|it| it.find(self.name()).ok()) else { return Ok(()) };
        second.standing.lock().known.is_fenced = true;
        second.history.lock().is_stale = true;
        second.mark_snapshot()
    }

    /// Comes before any change. Only the job that has opened the table passes them on.
    pub(crate) fn note_changer(&self, job: Option<Caller>) {
        let CopyStanding { known, job: own } = *self.standing.lock();
        let is_own = own.is_some() && own == job;
        if !is_own && (known.is_fenced || known.term > 0 && !known.is_alone) {
            self.go_alone();
        }
    }
}
