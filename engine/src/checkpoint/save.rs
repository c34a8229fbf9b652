//! Rank 0's part of a save.

use std::path::Path;

use rowferry_pserver::proto::{self, SaveRequest};

use super::manifest::{Base, Manifest, SavedTable};
use super::{Checkpoints, dense_file};
use crate::{Dense, Error, Result};

impl Checkpoints {
    pub(super) fn write(&mut self, step: u64, dense: &[&Dense], extra: &[u8]) -> Result<()> {
        let (number, partial) = self.folder.begin()?;
        let written = self.write_files(number, &partial, step, dense, extra);
        match written.and_then(|manifest| self.folder.publish(number, &partial).map(|()| manifest))
        {
            Ok(manifest) => {
                self.chain.retain(|_| manifest.base.is_some());
                self.chain.push(manifest);
                self.folder.prune(self.keep, &self.damaged)
            }
            Err(error) => {
                self.folder.clear_partial();
                Err(error)
            }
        }
    }

    /// The checkpoint that the next may build on. Once the increments are half as large as the full
    /// one, another full one is worth its cost.
    fn base(&self, tables: &[String]) -> Option<Base> {
        let ((full, increments), last) = (self.chain.split_first()?, self.chain.last()?);
        let bytes: u64 = increments.iter().map(Manifest::row_bytes).sum();
        let is_due = increments.len() >= self.max_increments || 2 * bytes >= full.row_bytes();
        let is_there = || {
            self.folder
                .chain(last.number)
                .is_ok_and(|chain| chain.iter().all(|link| self.folder.seems_whole(link)))
        };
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
            run: self.core.identity.run,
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
