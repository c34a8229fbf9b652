//! The folder of a job's checkpoints: who owns it, what it holds, and what stays.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::files::{damaged, sync};
use super::manifest::Manifest;
use crate::{Error, Result};

const PREFIX: &str = "checkpoint-";
/// Marks a checkpoint that is being written or removed.
const PARTIAL: &str = "partial";

/// A job's hold on a folder. It ends with the process, however that ends.
pub(super) struct Lock {
    file: File,
    process: u32,
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A forked child shares the lock, so closing the file would not be enough.
        if std::process::id() == self.process {
            let _ = self.file.unlock();
        }
    }
}

pub(super) struct Folder(PathBuf);

impl Folder {
    pub(super) fn at(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(Error::on_disk("use", path))?;
        if absolute.to_str().is_none() {
            return Err(Error::invalid(format!(
                "{absolute:?} is not UTF-8, so shards cannot be sent it"
            )));
        }
        if Manifest::read(&absolute).is_ok() {
            return Err(Error::invalid(format!(
                "{} is one checkpoint; give the folder in which it has its name, {PREFIX}NUMBER",
                absolute.display()
            )));
        }
        Ok(Self(absolute))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn path_of(&self, number: u64) -> PathBuf {
        self.0.join(name_of(number))
    }

    /// Creates and locks the folder, and clears what a crash left half done.
    pub(super) fn take(&self) -> Result<Lock> {
        fs::create_dir_all(&self.0).map_err(Error::on_disk("create", &self.0))?;
        let path = self.0.join("lock");
        let file = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .map_err(Error::on_disk("write", &path))?;
        // Some network file systems have no locks. A job there goes on without one.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::invalid(format!(
                "another job is using {}; wait for it to end, or give this one a folder of its own",
                self.0.display()
            )));
        }
        self.clear_partial();
        Ok(Lock { file, process: std::process::id() })
    }

    fn entries(&self) -> Result<Vec<PathBuf>> {
        if self.0.try_exists().is_ok_and(|exists| !exists) {
            return Ok(Vec::new());
        }
        let entries =
            fs::read_dir(&self.0).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
        entries.map_err(Error::on_disk("list", &self.0))
    }

    /// What cannot be removed now is tried again after the next save.
    pub(super) fn clear_partial(&self) {
        for path in self.entries().unwrap_or_default() {
            if path.extension() == Some(PARTIAL.as_ref())
                && number_of(&path.with_extension("")).is_some()
            {
                let _ = fs::remove_dir_all(path);
            }
        }
    }

    /// The checkpoints, newest first.
    pub(super) fn numbers(&self) -> Result<Vec<u64>> {
        let mut numbers: Vec<u64> =
            self.entries()?.iter().filter_map(|path| number_of(path)).collect();
        numbers.sort_unstable_by(|a, b| b.cmp(a));
        Ok(numbers)
    }

    pub(super) fn check_is_of_run(&self, run: u64) -> Result<()> {
        let numbers = self.numbers()?;
        let newest = numbers.iter().find_map(|&number| Manifest::read(&self.path_of(number)).ok());
        if numbers.is_empty() || newest.is_some_and(|manifest| manifest.run == run) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{} holds the checkpoints of an earlier run; choose another folder, or resume that run \
             (`--resume`, `resume(true)` or `rf.load`)",
            self.0.display()
        )))
    }

    /// A checkpoint's manifest, after those of the checkpoints that it builds on.
    pub(super) fn chain(&self, number: u64) -> Result<Vec<Manifest>> {
        let read = |number| {
            Manifest::read(&self.path_of(number)).map(|found| Manifest { number, ..found })
        };
        let mut chain = vec![read(number)?];
        while let Some(base) = chain[0].base {
            let found = read(base.number)?;
            if found.id != base.id || base.number >= chain[0].number {
                let why = format!("it is not the one that {} builds on", name_of(chain[0].number));
                return Err(damaged(&self.path_of(base.number), why));
            }
            chain.insert(0, found);
        }
        Ok(chain)
    }

    /// Whether all of a checkpoint's files of rows are there, each with its length.
    pub(super) fn seems_whole(&self, manifest: &Manifest) -> bool {
        let folder = self.path_of(manifest.number);
        let mut files = manifest.tables.iter().flat_map(|table| &table.files);
        files.all(|file| {
            folder.join(&file.name).metadata().is_ok_and(|found| found.len() == file.bytes)
        })
    }

    /// Creates the folder in which the next checkpoint is written.
    pub(super) fn begin(&self) -> Result<(u64, PathBuf)> {
        let number = self.numbers()?.first().map_or(1, |newest| newest + 1);
        let path = self.path_of(number).with_extension(PARTIAL);
        fs::create_dir(&path).map_err(Error::on_disk("create", &path)).map(|()| (number, path))
    }

    /// Shows a checkpoint whose files are all synced.
    pub(super) fn publish(&self, number: u64, partial: &Path) -> Result<()> {
        sync(partial)?;
        fs::rename(partial, self.path_of(number)).map_err(Error::on_disk("rename", partial))?;
        sync(&self.0)
    }

    /// Removes all but the newest `keep` checkpoints and those that they build on. Unless `keep` is
    /// 1, two full ones stay, so that no single file is needed by all.
    pub(super) fn prune(&self, keep: usize, damaged: &HashSet<u64>) -> Result<()> {
        let (numbers, mut needed) = (self.numbers()?, HashSet::new());
        let (mut kept, mut roots) = (0, HashSet::new());
        for chain in numbers.iter().filter_map(|&number| self.chain(number).ok()) {
            let is_spare_root = chain.len() == 1 && roots.len() < keep.min(2);
            if chain.iter().all(|link| !damaged.contains(&link.number) && self.seems_whole(link))
                && (kept < keep || is_spare_root)
            {
                roots.insert(chain[0].number);
                needed.extend(chain.iter().map(|link| link.number));
                kept += 1;
            }
        }
        for number in numbers.into_iter().filter(|number| kept >= keep && !needed.contains(number))
        {
            let path = self.path_of(number);
            fs::rename(&path, path.with_extension(PARTIAL))
                .map_err(Error::on_disk("remove", &path))?;
        }
        self.clear_partial();
        Ok(())
    }
}

pub(super) fn name_of(number: u64) -> String {
    format!("{PREFIX}{number:06}")
}

pub(super) fn number_of(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    name.strip_prefix(PREFIX)?
        .parse()
        .ok()
        .filter(|&number| number < 1 << 62 && name_of(number) == name)
}
