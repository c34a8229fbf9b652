//! Rank 0's part of a save.

use std::path::Path;

use rowferry_pserver::FolderLock;
use rowferry_pserver::proto::{self, SaveRequest};

use super::files::{warn, write_file};
use super::folder::Folder;
use super::manifest::{Base, Manifest, SavedTable};
use super::place::Place;
use super::{Checkpoints, dense_file};
use crate::core::Core;
use crate::{Dense, Error, Result};

/// Does all that a save does, on rank 0 and on every shard, but with no rows. So a folder that will
/// not do is refused before the training, and not after it.
pub(super) fn rehearse(core: &Core, folder: &Folder) -> Result<()> {
    let place = Place(folder.path().join(".rehearsal"));
    place.remove()?;
    let rehearse = || {
        let partial = place.begin()?;
        write_file(&partial.join(dense_file::NAME), b"rehearsal")?;
        let request =
            SaveRequest { folder: partial.display().to_string(), ..SaveRequest::default() };
        core.wait(&core.client.save(request))?;
        place.publish()
    };
    rehearse().and(place.remove())
}

impl Checkpoints {
    pub(super) fn write(
        &mut self,
        step: u64,
        dense: &[&Dense],
        extra: &[u8],
        is_last: bool,
    ) -> Result<()> {
        if self.lock.as_ref().is_some_and(FolderLock::is_lost) {
            return Err(Error::invalid(format!(
                "another job has taken {} meanwhile; give each job a folder of its own",
                self.path().display()
            )));
        }
        let (number, place) = (self.next_number, self.folder.place_of(self.next_number));
        let partial = place.begin()?;
        self.next_number += 1;
        self.unpublished.push(number);
        let kept = |error: Error, advice: &str| {
            let message =
                format!("{error}; what was written stays in {}{advice}", partial.display());
            Error::new(error.kind(), message)
        };
        let manifest = match self.write_files(number, &partial, step, dense, extra) {
            Ok(manifest) => manifest,
            Err(error) if is_last => {
                return Err(kept(error, " until a job opens the folder again"));
            }
            Err(error) => {
                self.discard_unpublished(number);
                return Err(error);
            }
        };
        place
            .publish()
            .map_err(|error| kept(error, ", and is whole: a job that resumes takes it up"))?;
        self.discard_unpublished(0);
        self.retention.add([number]);
        let is_connected = self.core.plan.lock().is_connected();
        if is_connected {
            let path = self.folder.path_of(number).display().to_string();
            self.core.wait(&self.core.client.publish(manifest.id, path))?;
        }
        self.chain.retain(|_| manifest.base.is_some());
        self.chain.push(manifest);
        if let Err(error) = self.retention.prune(&self.folder, self.keep) {
            warn(format_args!("{error}; old checkpoints stay until the next save"));
        }
        Ok(())
    }

    /// Frees the room of the failed saves from `first` on. What stays goes when the folder is next opened.
    fn discard_unpublished(&mut self, first: u64) {
        for number in self.unpublished.extract_if(.., |number| *number >= first) {
            let _ = self.folder.place_of(number).discard();
        }
    }

    /// The checkpoint that the next may build on. Once the increments are half as large as the full
    /// one, another full one is worth its cost.
    fn base(&self, tables: &[String]) -> Option<Base> {
        let ((full, increments), last) = (self.chain.split_first()?, self.chain.last()?);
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
        dense: &[&Dense],
        extra: &[u8],
    ) -> Result<Manifest> {
        let id = getrandom::u64().map_err(Error::cannot("name the checkpoint"))?;
        let declared = self.tables();
        let tables: Vec<String> = declared.iter().map(|(_, table)| table.name.clone()).collect();
        let mut base =
            self.base(&declared.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>());
        let (dense_bytes, dense_checksum) = dense_file::write(folder, dense, extra)?;
        let files = loop {
            let request = SaveRequest {
                caller: None,
                folder: folder.display().to_string(),
                tables: tables.clone(),
                checkpoint: id,
                base: base.map(|base| base.id),
                run: Some(self.run),
            };
            match self.core.wait(&self.core.client.save(request))? {
                Some(files) => break files,
                None if base.take().is_some() => {}
                None => return Err(Error::invalid("a shard would not write a full checkpoint")),
            }
        };
        // Each shard lists its files in the order of the tables.
        let saved = declared.iter().enumerate().map(|(number, (name, table))| SavedTable {
            declared: proto::Table { name: name.clone(), ..(**table).clone() },
            files: files.iter().skip(number).step_by(declared.len()).cloned().collect(),
        });
        let manifest = Manifest {
            id,
            number,
            run: self.run,
            step,
            base,
            tables: saved.collect(),
            dense: dense.iter().map(|dense| dense_file::describe(dense)).collect(),
            dense_bytes,
            dense_checksum,
        };
        manifest.write(folder).map(|()| manifest)
    }
}
