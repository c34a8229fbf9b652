//! A copy of a job's state that needs no shared folder, and ends with the job.

use std::fmt;
use std::path::Path;

use rowferry_pserver::proto::StashRequest;

use super::handle::synchronize;
use crate::job::{Group, Job};
use crate::step::{Dense, DenseCopy};
use crate::{Error, Result};

/// A state that the job can go back to, such as its best so far, from [`Job::stash`].
///
/// Each shard keeps its rows in a scratch file on its own host, and each rank its dense variables in
/// memory. Nothing outlives the job. All methods are collective calls, to be made between steps.
///
/// ```
/// let job = rowferry::Job::init()?;
/// let mut head = job.dense("head", &[1.0], rowferry::Optimizer::sgd(0.5))?;
/// let mut best = job.stash(std::env::temp_dir());
/// best.save(&[&head])?;
/// let mut step = job.step(1.0)?;
/// step.dense(&mut head, |_, gradient| gradient.fill(1.0))?;
/// step.commit(1.0)?;
/// best.load(&mut [&mut head])?;
/// assert_eq!(head.weights(), [1.0]);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
pub struct Stash {
    group: Group,
    folder: String,
    /// By name, once there has been a save.
    dense: Option<Vec<(String, DenseCopy)>>,
}

impl Job {
    /// An empty stash, with its files in `folder` on each host. A standalone server uses its
    /// `--checkpoint-root`, or else its temporary folder. Use one stash at a time.
    pub fn stash(&self, folder: impl AsRef<Path>) -> Stash {
        let folder = folder.as_ref().display().to_string();
        Stash { group: self.named("stash"), folder, dense: None }
    }
}

impl Stash {
    /// Replaces what it holds with all tables and `dense`, which must be all of the job's dense
    /// variables. After an error, it holds nothing.
    pub fn save(&mut self, dense: &[&Dense]) -> Result<()> {
        synchronize(&self.group, "stash", dense.iter().copied())?;
        self.dense = None;
        self.group.by_first_rank(|| self.call_shards(None))?;
        self.dense = Some(dense.iter().map(|it| (it.name().to_owned(), it.copy())).collect());
        Ok(())
    }

    /// Puts back the rows, the dense weights and their optimizers' state. It can be repeated.
    pub fn load(&self, dense: &mut [&mut Dense]) -> Result<()> {
        self.group.state.while_loading(|| self.put_back(dense))
    }

    fn put_back(&self, dense: &mut [&mut Dense]) -> Result<()> {
        synchronize(&self.group, "load of a stash", dense.iter().map(|dense| &**dense))?;
        let Some(copies) = self.dense.as_ref().filter(|copies| copies.len() == dense.len()) else {
            return Err(Error::invalid("the stash lacks the job's variables; call `save` first"));
        };
        self.group.by_first_rank(|| {
            let version = getrandom::u64().map_err(Error::cannot("name the rows"))?;
            // A failure leaves the tables incomplete.
            self.call_shards(Some(version)).map_err(|error| self.group.state.monitor().fail(error))
        })?;
        for (name, copy) in copies {
            if let Some(dense) = dense.iter_mut().find(|dense| dense.name() == name) {
                dense.restore(copy);
            }
        }
        Ok(())
    }

    fn call_shards(&self, restore_as: Option<u64>) -> Result<()> {
        let state = &self.group.state;
        let tables = state.tables.lock().clone();
        for table in tables {
            let folder = self.folder.clone();
            let request =
                StashRequest { caller: None, table: table.name.clone(), folder, restore_as };
            state.monitor().wait(&state.client().stash(request))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Stash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stash({:?})", self.folder)
    }
}
