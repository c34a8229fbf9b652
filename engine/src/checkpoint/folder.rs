//! The folder of a job's checkpoints: who owns it, and what it holds.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rowferry_pserver::FolderLock;

use super::directory::{Directory, INCOMPLETE, PARTIAL};
use super::files::{check_length, damaged, unreadable};
use super::manifest::Manifest;
use crate::{Error, Result};

const PREFIX: &str = "checkpoint-";
/// Names the start of a job for which a rank has begun a rescue.
pub(super) const RESCUED: &str = "rescued";

#[derive(Clone)]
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

    pub(super) fn directory_of(&self, number: u64) -> Directory {
        Directory(self.path_of(number))
    }

    /// Creates and locks the folder.
    pub(super) fn take(&self) -> Result<FolderLock> {
        fs::create_dir_all(&self.0).map_err(Error::on_disk("create", &self.0))?;
        let path = self.0.join("lock");
        FolderLock::take(&path).map_err(Error::on_disk("write", &path))?.ok_or_else(|| {
            Error::invalid(format!(
                "another job is using {}; wait for it to end, or give this one a folder of its own",
                self.0.display()
            ))
        })
    }

    fn entries(&self) -> Result<Vec<PathBuf>> {
        if self.0.try_exists().is_ok_and(|exists| !exists) {
            return Ok(Vec::new());
        }
        let entries =
            fs::read_dir(&self.0).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
        entries.map_err(Error::on_disk("list", &self.0))
    }

    /// Publishes a save that had written everything when it failed or was killed, and clears all
    /// else that was left half done.
    pub(super) fn recover(&self) -> Result<()> {
        // One that stays names an earlier start, and so means nothing.
        let _ = fs::remove_file(self.0.join(RESCUED));
        let entries = self.entries()?;
        let newest = self.numbers()?.first().copied();
        for number in &marked(&entries, PARTIAL) | &marked(&entries, INCOMPLETE) {
            let directory = self.directory_of(number);
            if Some(number) > newest && directory.is_written()? {
                directory.publish()?;
            } else {
                directory.discard()?;
            }
        }
        Ok(())
    }

    /// The checkpoints, newest first.
    pub(super) fn numbers(&self) -> Result<Vec<u64>> {
        let entries = self.entries()?;
        let all: BTreeSet<u64> = entries.iter().filter_map(|path| number_of(path)).collect();
        Ok((&all - &marked(&entries, INCOMPLETE)).into_iter().rev().collect())
    }

    /// The run of the newest checkpoint whose manifest can be read.
    pub(super) fn run(&self) -> Result<Option<u64>> {
        let read = |number| Manifest::read(&self.path_of(number)).ok();
        Ok(self.numbers()?.into_iter().find_map(read).map(|manifest| manifest.run))
    }

    pub(super) fn check_is_of_run(&self, run: u64) -> Result<()> {
        if self.numbers()?.is_empty() || self.run()? == Some(run) {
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

    /// Checks that a checkpoint has its manifest and all its files, each with its length.
    pub(super) fn check_lengths(&self, number: u64) -> Result<()> {
        let folder = self.path_of(number);
        for (name, expected) in Manifest::read(&folder)?.files() {
            let path = folder.join(name);
            check_length(&path, path.metadata().map_err(unreadable(&path))?.len(), expected)?;
        }
        Ok(())
    }
}

/// The numbers of those `entries` that are a checkpoint's name with this extension.
fn marked(entries: &[PathBuf], extension: &str) -> BTreeSet<u64> {
    let marked = entries.iter().filter(|path| path.extension() == Some(extension.as_ref()));
    marked.filter_map(|path| number_of(&path.with_extension(""))).collect()
}

pub(super) fn name_of(number: u64) -> String {
    format!("{PREFIX}{number:06}")
}

pub(super) fn number_of(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    let number: u64 = name.strip_prefix(PREFIX)?.parse().ok()?;
    (number < 1 << 62 && name_of(number) == name).then_some(number)
}
