//! Rank 0's part of a load. Nothing changes until a checkpoint has been found whole.

use std::collections::BTreeSet;

use rowferry_pserver::proto::{self, Layer, LoadRequest};

use super::dense_file::{self, DenseFile};
use super::files::{damaged, warn};
use super::manifest::{Manifest, SavedDense};
use super::{Checkpoints, Saved};
use crate::{Dense, Error, Result};

/// A checkpoint with the manifests of its chain, its own last.
type Found = (Saved, Vec<Manifest>, DenseFile);

impl Checkpoints {
    /// The newest checkpoint in which neither `check` nor this finds damage.
    pub(super) fn newest(
        &mut self,
        check: impl Fn(&Self, &[Manifest], &DenseFile) -> Result<()>,
    ) -> Result<Option<Found>> {
        let mut skipped = Vec::new();
        for number in self.folder.numbers()? {
            let path = self.folder.path_of(number);
            let examine = || {
                let chain = self.folder.chain(number)?;
                let file = DenseFile::read(&path, &chain[chain.len() - 1])?;
                check(self, &chain, &file)?;
                Ok::<_, Error>((file.extra()?, chain, file))
            };
            match examine() {
                Ok((extra, chain, file)) => {
                    let step = chain[chain.len() - 1].step;
                    return Ok(Some((Saved { path, step, extra, skipped }, chain, file)));
                }
                Err(error) if error.is_damage => {
                    self.retention.note_damage(number);
                    skipped.push(error.to_string());
                    // Increments on one damaged base all fail alike.
                    skipped.dedup();
                }
                Err(error) => return Err(error),
            }
        }
        match skipped.is_empty() {
            true => Ok(None),
            false => Err(damaged(
                self.path(),
                format_args!("no checkpoint is whole: {}", skipped.join("; ")),
            )),
        }
    }

    pub(super) fn read(&mut self, dense: &mut [&mut Dense]) -> Result<Option<Saved>> {
        let found = self.newest(|this, chain, file| {
            this.check_variables(&chain[chain.len() - 1], dense)?;
            file.arrays(dense)?;
            this.load_tables(chain, true)
        });
        let Some((saved, chain, file)) = found? else { return Ok(None) };
        for why in &saved.skipped {
            let (path, step) = (saved.path.display(), saved.step);
            warn(format_args!("{why}; loading the earlier {path}, of step {step}"));
        }
        self.chain.clear();
        // From here on a failure leaves the tables incomplete.
        self.load_tables(&chain, false).map_err(|error| self.core.fail(error))?;
        let mut arrays = file.arrays(dense)?.into_iter();
        for dense in dense {
            for (values, bytes) in dense.arrays_mut().into_iter().zip(&mut arrays) {
                bytemuck::cast_slice_mut(values).copy_from_slice(bytes);
            }
            let mut listed = chain[chain.len() - 1].dense.iter();
            dense.steps =
                listed.find(|saved| saved.name == dense.name()).map_or(0, |saved| saved.steps);
        }
        Ok(Some(saved))
    }

    fn check_variables(&self, manifest: &Manifest, dense: &[&mut Dense]) -> Result<()> {
        let table = |name: &String| format!("table {name:?}");
        let weights = |SavedDense { name, len, optimizer, .. }: &SavedDense| {
            format!("{name:?} with {len} weights and {optimizer:?}")
        };
        let mut saved: BTreeSet<String> = manifest.table_names().iter().map(table).collect();
        saved.extend(manifest.dense.iter().map(weights));
        let mut declared: BTreeSet<String> =
            self.tables().iter().map(|(name, _)| table(name)).collect();
        declared.extend(dense.iter().map(|dense| weights(&dense_file::describe(dense))));
        let difference =
            match (saved.difference(&declared).next(), declared.difference(&saved).next()) {
                (None, None) => return Ok(()),
                (Some(then), Some(now)) => format!("has {then}, but the job has {now}"),
                (Some(then), None) => format!("has {then}, but the job does not"),
                (None, Some(now)) => format!("lacks {now}"),
            };
        let path = self.folder.path_of(manifest.number);
        Err(Error::invalid(format!(
            "{} {difference}; declare the variables as they were",
            path.display()
        )))
    }

    fn load_tables(&self, chain: &[Manifest], only_verify: bool) -> Result<()> {
        for (name, own) in &self.tables() {
            let saved = chain[chain.len() - 1].table(name).map(|saved| saved.declared.clone());
            // Under another name, it still has the initial values of the one that it was saved with.
            let origin = |saved: &proto::Table| saved.origin().to_owned();
            let table = saved.map(|saved| proto::Table {
                name: own.name.clone(),
                origin: origin(&saved),
                ..saved
            });
            let layer = |manifest: &Manifest| {
                let folder = self.folder.path_of(manifest.number);
                let saved = manifest
                    .table(name)
                    .ok_or_else(|| damaged(&folder, format_args!("it lacks table {name:?}")))?;
                Ok(Layer { folder: folder.display().to_string(), files: saved.files.clone() })
            };
            let layers = chain.iter().map(layer).collect::<Result<_>>()?;
            let request =
                LoadRequest { caller: None, table, layers, only_verify, run: Some(self.run) };
            self.core.wait(&self.core.client.load(request))?;
        }
        Ok(())
    }
}
