//! Saving a job's state, and loading it at any number of workers and servers.
//!
//! Rank 0 owns the folder and the dense weights' file. Each shard writes and reads its own rows.

mod builder;
mod dense_file;
mod files;
mod first_rank;
mod folder;
pub mod inspect;
mod load;
mod manifest;
mod place;
mod retention;
mod save;

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use builder::CheckpointsBuilder;
use folder::Folder;
use retention::Retention;
use rowferry_pserver::{FolderLock, proto};

use crate::core::Core;
use crate::stop::Watch;
use crate::{Dense, Error, Group, Result};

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
    core: Arc<Core>,
    group: Group,
    folder: Folder,
    pub(crate) keep: usize,
    /// If not all the job's tables are meant: these, each with its name in the files.
    pub(crate) selected: Option<Vec<(String, Arc<proto::Table>)>>,
    max_increments: usize,
    is_read_only: bool,
    watch: Option<Watch>,
    /// Held by rank 0, which alone knows what follows.
    lock: Option<FolderLock>,
    /// The last checkpoint saved here, after those that it builds on.
    chain: Vec<manifest::Manifest>,
    retention: Retention,
    next_number: u64,
    /// The saves that failed and kept their files, until a later one succeeds.
    unpublished: Vec<u64>,
    /// That of the folder's checkpoints if the job goes on with them, and otherwise the job's own.
    run: u64,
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
}

impl Checkpoints {
    /// The folder, as an absolute path.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Saves the job's state as a new checkpoint, and removes old ones. `dense` must be all of the
    /// job's dense variables. `step` and rank 0's `extra` come back from `load`.
    pub fn save(&mut self, step: u64, dense: &[&Dense], extra: &[u8]) -> Result<()> {
        self.save_as(step, dense, extra, false)
    }

    /// Like [`save`](Self::save), for a run's last checkpoint. If it fails, the files that it has
    /// written stay, and the error says where.
    pub fn save_last(&mut self, step: u64, dense: &[&Dense], extra: &[u8]) -> Result<()> {
        self.save_as(step, dense, extra, true)
    }

    fn save_as(&mut self, step: u64, dense: &[&Dense], extra: &[u8], is_last: bool) -> Result<()> {
        if self.is_read_only {
            return Err(Error::invalid(format!("{} was opened read-only", self.path().display())));
        }
        self.meet(&format!("save of step {step}"), dense.iter().copied())?;
        self.core.check_no_rows_are_lost()?;
        self.group.clone().by_first_rank(|| self.write(step, dense, extra, is_last))
    }

    /// The newest checkpoint whose own files can be read, if the folder has any. Nothing is loaded,
    /// and rows are not checked. Use it to compare settings before declaring variables.
    pub fn peek(&mut self) -> Result<Option<Saved>> {
        self.announce(|this| this.newest(|_, _, _| Ok(())).map(|found| found.map(|found| found.0)))
    }

    /// Replaces all rows, dense weights and optimizer state with those of the newest checkpoint
    /// that is whole. It returns `None` if the folder has no checkpoint, and fails if it has only
    /// damaged ones. The job must have declared just the variables that were saved. Running servers
    /// refuse to replace rows that are another run's and in no checkpoint.
    pub fn load(&mut self, dense: &mut [&mut Dense]) -> Result<Option<Saved>> {
        self.meet("load", dense.iter().map(|dense| &**dense))?;
        let saved = self.announce(|this| this.read(dense))?;
        if saved.is_some() {
            dense.iter_mut().try_for_each(|dense| dense.copy_first_rank())?;
            for (_, table) in self.tables() {
                self.core.lost_rows.lock().remove(&table.name);
            }
        }
        Ok(saved)
    }

    /// The number of a signal that has asked the job to stop, if one has. All ranks get the same
    /// answer. Ask after each step; then save, and finish the job.
    pub fn stop_signal(&self) -> Result<Option<i32>> {
        self.watch.as_ref().map_or(Ok(None), |watch| watch.agree(&self.group))
    }

    /// The tables to save or load, each with its name in the files.
    fn tables(&self) -> Vec<(String, Arc<proto::Table>)> {
        let all = || {
            self.core
                .tables
                .lock()
                .iter()
                .map(|table| (table.name.clone(), table.clone()))
                .collect()
        };
        self.selected.clone().unwrap_or_else(all)
    }

    /// Returns once every rank has come here with all its steps applied.
    fn meet<'a>(&self, call: &str, dense: impl Iterator<Item = &'a Dense>) -> Result<()> {
        let own = dense.filter(|dense| Arc::ptr_eq(&dense.core, &self.core));
        let given: Vec<&str> = own.map(Dense::name).collect();
        let declared = self.core.plan.lock().dense_count();
        if given.len() != declared || given.iter().collect::<HashSet<_>>().len() != declared {
            return Err(Error::invalid(format!(
                "a checkpoint holds all {declared} dense variables of the job, but got {given:?}"
            )));
        }
        if self.core.is_in_step.load(Relaxed) {
            return Err(Error::invalid(format!(
                "the {call} is in the middle of a step; commit first"
            )));
        }
        self.core.settle()?;
        self.group.named(call).barrier()
    }

    /// Gives all ranks what rank 0 finds.
    fn announce(
        &mut self,
        find: impl FnOnce(&mut Self) -> Result<Option<Saved>>,
    ) -> Result<Option<Saved>> {
        let (group, mut extra) = (self.group.clone(), Vec::new());
        let found = group.by_first_rank(|| {
            let Some(saved) = find(self)? else { return Ok(None) };
            // As JSON, these bytes would be several times their size.
            extra = saved.extra;
            Ok(Some((saved.path, saved.step, saved.skipped)))
        })?;
        let Some((path, step, skipped)) = found else { return Ok(None) };
        Ok(Some(Saved { path, step, extra: group.bytes_of_first_rank(&extra)?, skipped }))
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoints({:?})", self.path())
    }
}
