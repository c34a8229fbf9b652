//! A save, nearly all of which is rank 0's work.

use std::collections::HashSet;
use std::path::Path;

use rowferry_pserver::FolderLock;
use rowferry_pserver::proto::{self, SaveRequest};

use super::dense_file::{self, Gathered};
use super::directory::Directory;
use super::files::{warn, write_file};
use super::folder::Folder;
use super::handle::{Checkpoints, synchronize};
use super::manifest::{Base, DENSE_FILE, Manifest, TableEntry};
use crate::job::JobState;
use crate::step::Dense;
use crate::{Error, Result};

/// Does all that a save does, on rank 0 and on every shard, but with no rows. So a folder that will
/// not do is refused before the training, and not after it.
pub(super) fn try_saving(state: &JobState, folder: &Folder) -> Result<()> {
    let directory = Directory(folder.path().join(".rehearsal"));
    directory.remove()?;
    let save = || {
        let partial = directory.begin()?;
        write_file(&partial.join(DENSE_FILE), b"rehearsal")?;
        let request =
            SaveRequest { folder: partial.display().to_string(), ..SaveRequest::default() };
        state.monitor().wait(&state.client().save(request))?;
        directory.publish()
    };
    save().and(directory.remove())
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    Usual,
    Best,
    Last,
}

impl Checkpoints {
    /// Saves the job's state as a new checkpoint, and removes old ones. `dense` must be all of the
    /// job's dense variables. `step` and rank 0's `extra` come back from `load`.
    pub fn save(&mut self, step: u64, dense: &[&Dense], extra: &[u8]) -> Result<()> {
        self.save_as(step, dense, extra, Occasion::Usual)
    }

    /// Like [`save`](Self::save), for the best weights so far. This checkpoint is not removed until a
    /// better one has taken its place, and [`load_best`](Self::load_best) goes back to it.
    pub fn save_best(&mut self, step: u64, dense: &[&Dense], extra: &[u8]) -> Result<()> {
        self.save_as(step, dense, extra, Occasion::Best)
    }

    /// Like [`save`](Self::save), for a run's last checkpoint. If it fails, the files that it has
    /// written stay, and the error says where.
    pub fn save_last(&mut self, step: u64, dense: &[&Dense], extra: &[u8]) -> Result<()> {
        self.save_as(step, dense, extra, Occasion::Last)
    }

    pub(super) fn check_is_writable(&self) -> Result<()> {
        if self.is_read_only {
            return Err(Error::invalid(format!("{} was opened read-only", self.path().display())));
        }
        Ok(())
    }

    fn save_as(
        &mut self,
        step: u64,
        dense: &[&Dense],
        extra: &[u8],
        occasion: Occasion,
    ) -> Result<()> {
        self.check_is_writable()?;
        synchronize(&self.group, &format!("save of step {step}"), dense.iter().copied())?;
        self.state.check_no_rows_are_lost()?;
        let dense = dense_file::gather(dense)?;
        self.group.clone().by_first_rank(|| self.write(step, &dense, extra, occasion))
    }

    pub(super) fn write(
        &mut self,
        step: u64,
        dense: &[Gathered],
        extra: &[u8],
        occasion: Occasion,
    ) -> Result<()> {
        if self.lock.as_ref().is_some_and(FolderLock::is_lost) {
            return Err(Error::invalid(format!(
                "another job has taken {} meanwhile; give each job a folder of its own",
                self.path().display()
            )));
        }
        let number = self.next_number;
        let directory = self.folder.directory_of(number);
        let partial = directory.begin()?;
        self.next_number += 1;
        self.unpublished.push(number);
        let kept = |error: Error, advice: &str| {
            let message =
                format!("{error}; what was written stays in {}{advice}", partial.display());
            Error::new(error.kind(), message)
        };
        let manifest = match self.write_files(number, &partial, step, dense, extra, occasion) {
            Ok(manifest) => manifest,
            Err(error) if occasion == Occasion::Last => {
                return Err(kept(error, " until a job opens the folder again"));
            }
            Err(error) => {
                self.discard_unpublished(number);
                return Err(error);
            }
        };
        let advice = ", and is whole: a job that resumes takes it up";
        directory.publish().map_err(|error| kept(error, advice))?;
        self.discard_unpublished(0);
        self.retention.unread.insert(number);
        if self.state.worker.plan.lock().is_connected() {
            let path = self.folder.path_of(number).display().to_string();
            self.call_shards(|client| client.publish(manifest.id, path))?;
        }
        if manifest.base.is_none() {
            self.chain.clear();
        }
        self.best = manifest.best;
        self.chain.push(manifest);
        if let Err(error) = self.retention.prune(&self.folder, self.keep) {
            warn(format_args!("{error}; old checkpoints stay until the next save"));
        }
        Ok(())
    }

    /// Frees the room of the failed saves from `first` on. What stays goes when the folder is next opened.
    fn discard_unpublished(&mut self, first: u64) {
        for number in self.unpublished.extract_if(.., |number| *number >= first) {
            let _ = self.folder.directory_of(number).discard();
        }
    }

    /// The checkpoint that the next may build on. Once the increments are half as large as the full
    /// one, another full one is worth its cost.
    fn base(&self, tables: &[String]) -> Option<Base> {
        let (full, increments) = self.chain.split_first()?;
        let last = self.chain.last()?;
        let bytes: u64 = increments.iter().map(Manifest::row_bytes).sum();
        let is_due = increments.len() >= self.max_increments || 2 * bytes >= full.row_bytes();
        let is_there =
            || self.chain.iter().all(|link| self.folder.check_lengths(link.number).is_ok());
        (!is_due && last.table_names() == tables && is_there())
            .then_some(Base { id: last.id, number: last.number })
    }

    fn write_files(
        &self,
        number: u64,
        folder: &Path,
        step: u64,
        dense: &[Gathered],
        extra: &[u8],
        occasion: Occasion,
    ) -> Result<Manifest> {
        let id = getrandom::u64().map_err(Error::cannot("name the checkpoint"))?;
        let declared = self.tables();
        let tables: Vec<String> = declared.iter().map(|(_, table)| table.name.clone()).collect();
        let names: Vec<String> = declared.iter().map(|(name, _)| name.clone()).collect();
        let mut base = self.base(&names);
        let (dense_bytes, dense_checksum) = dense_file::write(folder, dense, extra)?;
        let files = loop {
            let request = SaveRequest {
                caller: None,
                folder: folder.display().to_string(),
                tables: tables.clone(),
                checkpoint: id,
                base: base.map(|base| base.id),
                run: Some(self.run),
                epoch: 0,
            };
            match self.call_shards(|client| client.save(request))? {
                Some(files) => break files,
                None if base.take().is_some() => {}
                None => return Err(Error::invalid("a shard would not write a full checkpoint")),
            }
        };
        if self.state.worker.plan.lock().replicas() > 1 {
            remove_strays(folder, &files);
        }
        // Each shard lists its files in the order of the tables.
        let saved = declared.iter().enumerate().map(|(number, (name, table))| TableEntry {
            declared: proto::Table { name: name.clone(), ..(**table).clone().without_spill() },
            files: files.iter().skip(number).step_by(declared.len()).cloned().collect(),
        });
        let manifest = Manifest {
            id,
            number,
            run: self.run,
            step,
            base,
            best: if occasion == Occasion::Best { Some(Base { id, number }) } else { self.best },
            tables: saved.collect(),
            dense: dense.iter().map(|(dense, _)| dense_file::describe(dense)).collect(),
            dense_bytes,
            dense_checksum,
        };
        manifest.write(folder).map(|()| manifest)
    }
}

/// Removes what servers that were lost during the save have written. Any that stays only takes room.
fn remove_strays(folder: &Path, files: &[proto::RowFile]) {
    let listed: HashSet<&str> = files.iter().map(|file| &*file.name).chain([DENSE_FILE]).collect();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if !listed.contains(&*entry.file_name().to_string_lossy()) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
