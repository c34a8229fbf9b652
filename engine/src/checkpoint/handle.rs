//! An open folder of checkpoints, and what its saves and loads have in common.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rowferry_cluster::SignalWatch;
use rowferry_pserver::{Client, FolderLock, PendingCall, proto};

use super::folder::Folder;
use super::manifest::{Base, Manifest};
use super::options::TableInCheckpoint;
use super::retention::Retention;
use crate::job::{Group, JobState};
use crate::step::Dense;
use crate::table::Table;
use crate::{Error, Result};

/// A job's folder of checkpoints, from [`Job::checkpoints`](crate::Job::checkpoints).
///
/// A checkpoint holds every table and every [`Dense`] of the job, with their optimizers' state.
/// All methods are collective calls, to be made between steps. An error of kind `Checkpoint` or
/// `Invalid` reaches every rank, and leaves the job and the earlier checkpoints as they were.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// let job = rowferry::Job::init()?;
/// let mut checkpoints = job.checkpoints(&folder).resume(true).open()?;
/// let mut head = job.dense("head", &[0.0; 8], rowferry::Optimizer::adam(0.01))?;
/// let first = checkpoints.load(&mut [&mut head])?.map_or(0, |saved| saved.step);
/// for done in first + 1..=200 {
///     // One step of training.
///     if done % 100 == 0 {
///         checkpoints.save(done, &[&head], b"")?;
///     }
/// }
/// job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
pub struct Checkpoints {
    pub(super) state: Arc<JobState>,
    pub(super) group: Group,
    pub(super) folder: Folder,
    pub(super) keep: usize,
    /// If not all the job's tables are meant: these, each with its name in the files.
    pub(super) selected: Option<Vec<(String, Arc<proto::Table>)>>,
    pub(super) max_increments: usize,
    pub(super) is_read_only: bool,
    pub(super) watch: Option<SignalWatch>,
    /// Held by rank 0, which alone knows what follows.
    pub(super) lock: Option<FolderLock>,
    /// The last checkpoint saved here, after those that it builds on.
    pub(super) chain: Vec<Manifest>,
    pub(super) retention: Retention,
    /// The checkpoint that the next ones name as the best.
    pub(super) best: Option<Base>,
    pub(super) next_number: u64,
    /// The saves that failed and kept their files, until a later one succeeds.
    pub(super) unpublished: Vec<u64>,
    /// That of the folder's checkpoints if the job goes on with them, and otherwise the job's own.
    pub(super) run: u64,
    /// The way to the shards during a rescue.
    pub(super) successor: Option<Client>,
}

/// What the caller gave to a checkpoint, from [`Checkpoints::load`] or [`Checkpoints::peek`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Saved {
    /// The checkpoint's own folder.
    pub path: PathBuf,
    /// The step that was given to `save`.
    pub step: u64,
    /// Rank 0's extra bytes.
    pub extra: Vec<u8>,
    /// Why each newer checkpoint was passed over. Rank 0 has printed these to stderr.
    pub skipped: Vec<String>,
    /// Its tables.
    pub tables: Vec<TableInCheckpoint>,
}

impl Checkpoints {
    /// The folder, as an absolute path.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Limits the saves and loads from now on to these tables, each under its name in the files.
    pub fn select_tables<'a>(&mut self, tables: impl IntoIterator<Item = (&'a str, &'a Table)>) {
        let named = tables.into_iter().map(|(name, table)| (name.to_owned(), table.spec.clone()));
        self.selected = Some(named.collect());
    }

    /// Changes how many of the newest checkpoints stay. At least one does.
    pub fn set_keep(&mut self, keep: usize) {
        self.keep = keep.max(1);
    }

    /// The number of a signal that has asked the job to stop, if one has. All ranks get the same
    /// answer. Ask after each step; then save, and finish the job.
    pub fn stop_signal(&self) -> Result<Option<i32>> {
        match &self.watch {
            Some(watch) => self.group.agree_on_stop(watch),
            None => Ok(None),
        }
    }

    pub(super) fn call_shards<T>(&self, call: impl FnOnce(&Client) -> PendingCall<T>) -> Result<T> {
        match &self.successor {
            Some(client) => call(client).wait().map_err(Error::from_client),
            None => self.state.monitor().wait(&call(self.state.client())),
        }
    }

    /// The tables to save or load, each with its name in the files.
    pub(super) fn tables(&self) -> Vec<(String, Arc<proto::Table>)> {
        if let Some(selected) = &self.selected {
            return selected.clone();
        }
        self.state.tables.lock().iter().map(|table| (table.name.clone(), table.clone())).collect()
    }
}

pub(super) fn check_has_all<'a>(
    group: &Group,
    dense: impl Iterator<Item = &'a Dense>,
) -> Result<()> {
    let own = dense.filter(|dense| Arc::ptr_eq(&dense.state, &group.state));
    let given: Vec<&str> = own.map(Dense::name).collect();
    let declared = group.state.worker.plan.lock().dense_count();
    if given.len() != declared || given.iter().collect::<HashSet<_>>().len() != declared {
        return Err(Error::invalid(format!(
            "a checkpoint holds all {declared} dense variables of the job, but got {given:?}"
        )));
    }
    Ok(())
}

/// Returns once every rank has come here with all its steps applied.
pub(super) fn synchronize<'a>(
    group: &Group,
    call: &str,
    dense: impl Iterator<Item = &'a Dense>,
) -> Result<()> {
    check_has_all(group, dense)?;
    if group.state.is_in_step.load(Relaxed) {
        return Err(Error::invalid(format!("the {call} is in the middle of a step; commit first")));
    }
    group.state.wait_for_last_round()?;
    group.named(call).barrier()
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoints({:?})", self.path())
    }
}
