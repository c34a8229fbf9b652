//! One checkpoint, read with no job.

use std::fmt;
use std::path::{Path, PathBuf};

use super::dense_file::DenseFile;
use super::files::{damaged, warn};
use super::folder::{Folder, name_of};
use super::manifest::Manifest;
use super::saved_table::SavedTable;
use crate::{Error, Result};

/// A checkpoint to score with or to export. Reading changes nothing, and a job may go on saving.
///
/// ```no_run
/// let checkpoint = rowferry::Checkpoint::newest("model")?;
/// let rows = checkpoint.table("items")?.load()?.lookup(&[7, 8])?;
/// let dense = checkpoint.dense()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    pub(super) folder: Folder,
    /// Its own manifest, after those of its bases.
    pub(super) chain: Vec<Manifest>,
}

impl Checkpoint {
    /// The numbers of the checkpoints in `folder`, newest first.
    pub fn numbers(folder: impl AsRef<Path>) -> Result<Vec<u64>> {
        Folder::at(folder.as_ref())?.numbers()
    }

    /// Reads only the manifests. Other files are checked as they are read.
    pub fn open(folder: impl AsRef<Path>, number: u64) -> Result<Self> {
        let folder = Folder::at(folder.as_ref())?;
        Ok(Self { chain: folder.chain(number)?, folder })
    }

    /// The newest checkpoint whose weights are whole, which it reads once to find out.
    pub fn newest(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let found = Self::read_newest(folder, |found| found.verify().map(|()| found))?;
        found.ok_or_else(|| Error::invalid(format!("{} holds no checkpoint", folder.display())))
    }

    /// What `read` makes of the newest checkpoint in which it meets no damage. Those with damage get
    /// a warning. It returns `None` if the folder has no checkpoint.
    pub fn read_newest<T>(
        folder: impl AsRef<Path>,
        mut read: impl FnMut(Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let folder = folder.as_ref();
        let mut skipped = Vec::new();
        for number in Self::numbers(folder)? {
            let outcome =
                Self::open(folder, number).and_then(|it| Ok((it.path(), it.step(), read(it)?)));
            match outcome {
                Ok((path, step, result)) => {
                    for why in skipped {
                        let path = path.display();
                        warn(format_args!("{why}; loading the earlier {path}, of step {step}"));
                    }
                    return Ok(Some(result));
                }
                Err(error) if error.is_damage() => skipped.push(error.to_string()),
                Err(error) => return Err(error),
            }
            skipped.dedup();
        }
        if skipped.is_empty() {
            return Ok(None);
        }
        Err(damaged(folder, format_args!("no checkpoint is whole: {}", skipped.join("; "))))
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.chain[self.chain.len() - 1]
    }

    /// Its own folder.
    pub fn path(&self) -> PathBuf {
        self.folder.path_of(self.number())
    }

    /// Later checkpoints of a run have higher numbers.
    pub fn number(&self) -> u64 {
        self.manifest().number
    }

    /// A random number that no other checkpoint has.
    pub fn id(&self) -> u64 {
        self.manifest().id
    }

    /// A random number that the checkpoints of one run share.
    pub fn run(&self) -> u64 {
        self.manifest().run
    }

    /// The step that was passed to `save`.
    pub fn step(&self) -> u64 {
        self.manifest().step
    }

    /// The last one that `save_best` had made by then.
    pub fn best(&self) -> Result<Option<Self>> {
        let Some(best) = self.manifest().best else { return Ok(None) };
        let found = Self::open(self.folder.path(), best.number)?;
        if found.id() != best.id {
            let why = format!("it is not the one that {} names", name_of(self.number()));
            return Err(damaged(&found.path(), why));
        }
        Ok(Some(found))
    }

    /// The bytes that were passed to `save`.
    pub fn extra(&self) -> Result<Vec<u8>> {
        DenseFile::read(&self.path(), self.manifest())?.extra()
    }

    /// The name and the weights of each dense variable.
    pub fn dense(&self) -> Result<Vec<(String, Vec<f32>)>> {
        let file = DenseFile::read(&self.path(), self.manifest())?;
        let names = self.manifest().dense.iter().map(|dense| &dense.name);
        names.map(|name| Ok((name.clone(), file.weights(name)?))).collect()
    }

    /// The names of its tables.
    pub fn tables(&self) -> Vec<String> {
        self.manifest().table_names()
    }

    /// One of those.
    pub fn table(&self, name: &str) -> Result<SavedTable<'_>> {
        SavedTable::of(self, name)
    }

    fn verify(&self) -> Result<()> {
        DenseFile::read(&self.path(), self.manifest())?;
        self.tables().iter().try_for_each(|name| self.table(name)?.verify())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({:?})", self.path())
    }
}
