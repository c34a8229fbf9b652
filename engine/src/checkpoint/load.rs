//! A load, nearly all of which is rank 0's work. Nothing changes until a checkpoint has been found whole.

use std::collections::BTreeSet;

use rowferry_pserver::proto::{self, Layer, LoadRequest};

use super::dense_file::{self, DenseFile};
use super::files::{damaged, warn};
use super::handle::{Checkpoints, Saved, synchronize};
use super::manifest::{Manifest, SavedDense};
use super::options::{LoadOptions, TableInCheckpoint};
use crate::step::Dense;
use crate::{Error, Result};

/// A checkpoint with the manifests of its chain, its own last.
type Found = (Saved, Vec<Manifest>, DenseFile);

impl Checkpoints {
    /// The newest checkpoint whose own files can be read, if the folder has any. Nothing is loaded,
    /// and rows are not checked. Use it to compare settings before declaring variables.
    pub fn peek(&mut self) -> Result<Option<Saved>> {
        self.found_by_first_rank(|this| {
            let found = this.first_whole(this.folder.numbers()?, |_, _, _| Ok(()))?;
            Ok(found.map(|(saved, ..)| saved))
        })
    }

    /// Replaces all rows, dense weights and optimizer state with those of the newest checkpoint
    /// that is whole. It returns `None` if the folder has no checkpoint, and fails if it has only
    /// damaged ones. The job must have declared just the variables that were saved. Running servers
    /// refuse to replace rows that are another run's and in no checkpoint.
    pub fn load(&mut self, dense: &mut [&mut Dense]) -> Result<Option<Saved>> {
        self.load_with(dense, LoadOptions::default())
    }

    /// Like [`load`](Self::load), for tables that differ from the saved ones.
    pub fn load_with(
        &mut self,
        dense: &mut [&mut Dense],
        options: LoadOptions,
    ) -> Result<Option<Saved>> {
        let all = |this: &Self| this.folder.numbers();
        self.state.clone().while_loading(|| self.load_one_of(all, dense, options))
    }

    /// Like [`load`](Self::load), for the checkpoint of the last [`save_best`](Self::save_best) in
    /// this job or in the run that it has loaded. It returns `None` if there was none.
    pub fn load_best(&mut self, dense: &mut [&mut Dense]) -> Result<Option<Saved>> {
        let best = |this: &Self| Ok(Vec::from_iter(this.best.map(|best| best.number)));
        self.state.clone().while_loading(|| self.load_one_of(best, dense, LoadOptions::default()))
    }

    fn load_one_of(
        &mut self,
        numbers: impl FnOnce(&Self) -> Result<Vec<u64>>,
        dense: &mut [&mut Dense],
        options: LoadOptions,
    ) -> Result<Option<Saved>> {
        synchronize(&self.group, "load", dense.iter().map(|dense| &**dense))?;
        let saved = self.found_by_first_rank(|this| this.read(numbers(this)?, dense, options))?;
        if saved.is_some() {
            for dense in dense {
                dense.copy_first_rank()?;
            }
            for (_, table) in self.tables() {
                self.state.lost_rows.lock().remove(&table.name);
            }
        }
        Ok(saved)
    }

    /// Gives all ranks what rank 0 finds.
    fn found_by_first_rank(
        &mut self,
        find: impl FnOnce(&mut Self) -> Result<Option<Saved>>,
    ) -> Result<Option<Saved>> {
        let group = self.group.clone();
        let mut extra = Vec::new();
        let found = group.by_first_rank(|| {
            let Some(saved) = find(self)? else { return Ok(None) };
            // As JSON, these bytes would be several times their size.
            extra = saved.extra;
            Ok(Some((saved.path, saved.step, saved.skipped, saved.tables)))
        })?;
        let Some((path, step, skipped, tables)) = found else { return Ok(None) };
        Ok(Some(Saved { path, step, extra: group.bytes_of_first_rank(&extra)?, skipped, tables }))
    }

    /// The first of these checkpoints in which neither `check` nor this finds damage.
    fn first_whole(
        &mut self,
        numbers: Vec<u64>,
        check: impl Fn(&Self, &[Manifest], &DenseFile) -> Result<()>,
    ) -> Result<Option<Found>> {
        let mut skipped = Vec::new();
        for number in numbers {
            let path = self.folder.path_of(number);
            let examine = || {
                let chain = self.folder.chain(number)?;
                let file = DenseFile::read(&path, &chain[chain.len() - 1])?;
                check(self, &chain, &file)?;
                Ok::<_, Error>((file.extra()?, chain, file))
            };
            match examine() {
                Ok((extra, chain, file)) => {
                    let Manifest { step, ref tables, .. } = chain[chain.len() - 1];
                    let tables =
                        tables.iter().map(|it| TableInCheckpoint(it.declared.clone())).collect();
                    return Ok(Some((Saved { path, step, extra, skipped, tables }, chain, file)));
                }
                Err(error) if error.is_damage() => {
                    self.retention.note_damage(number);
                    skipped.push(error.to_string());
                    // Increments on one damaged base all fail alike.
                    skipped.dedup();
                }
                Err(error) => return Err(error),
            }
        }
        if skipped.is_empty() {
            return Ok(None);
        }
        Err(damaged(self.path(), format_args!("no checkpoint is whole: {}", skipped.join("; "))))
    }

    fn read(
        &mut self,
        numbers: Vec<u64>,
        dense: &mut [&mut Dense],
        options: LoadOptions,
    ) -> Result<Option<Saved>> {
        let found = self.first_whole(numbers, |this, chain, file| {
            this.check_variables(&chain[chain.len() - 1], dense, options)?;
            file.arrays(dense)?;
            this.load_tables(chain, true, options)
        });
        let Some((saved, chain, file)) = found? else { return Ok(None) };
        for why in &saved.skipped {
            let path = saved.path.display();
            let step = saved.step;
            warn(format_args!("{why}; loading the earlier {path}, of step {step}"));
        }
        self.chain.clear();
        self.best = chain[chain.len() - 1].best;
        // From here on a failure leaves the tables incomplete.
        self.load_tables(&chain, false, options)
            .map_err(|error| self.state.monitor().fail(error))?;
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

    fn check_variables(
        &self,
        manifest: &Manifest,
        dense: &[&mut Dense],
        options: LoadOptions,
    ) -> Result<()> {
        let table = |name: &String| format!("table {name:?}");
        let weights = |SavedDense { name, len, optimizer, .. }: &SavedDense| {
            format!("{name:?} with {len} weights and {optimizer:?}")
        };
        let mut saved: BTreeSet<String> = manifest.table_names().iter().map(table).collect();
        let mut declared: BTreeSet<String> =
            self.tables().iter().map(|(name, _)| table(name)).collect();
        saved.retain(|table| !options.may_skip || declared.contains(table));
        saved.extend(manifest.dense.iter().map(weights));
        declared.extend(dense.iter().map(|dense| weights(&dense_file::describe(dense))));
        let difference =
            match (saved.difference(&declared).next(), declared.difference(&saved).next()) {
                (None, None) => return Ok(()),
                (Some(then), Some(now)) => format!("has {then}, but the job has {now}"),
                (Some(then), None) => format!("has {then}, but the job does not"),
                (None, Some(now)) => format!("lacks {now}"),
            };
        let path = self.folder.path_of(manifest.number);
        let why = format!("{} {difference}; declare the variables as they were", path.display());
        Err(Error::invalid(why))
    }

    fn load_tables(
        &self,
        chain: &[Manifest],
        only_verify: bool,
        options: LoadOptions,
    ) -> Result<()> {
        for (name, own) in &self.tables() {
            let saved = chain[chain.len() - 1].table(name).map(|saved| saved.declared.clone());
            // Under another name, it still has the initial values of the one that it was saved with.
            let table = saved.map(|saved| proto::Table {
                name: own.name.clone(),
                origin: saved.origin().to_owned(),
                ..saved
            });
            let layer = |manifest: &Manifest| {
                let folder = self.folder.path_of(manifest.number);
                let lacking = || damaged(&folder, format_args!("it lacks table {name:?}"));
                let saved = manifest.table(name).ok_or_else(lacking)?;
                Ok(Layer { folder: folder.display().to_string(), files: saved.files.clone() })
            };
            let layers = chain.iter().map(layer).collect::<Result<_>>()?;
            let LoadOptions { is_weights_only, may_grow, .. } = options;
            let request = LoadRequest {
                caller: None,
                table,
                layers,
                only_verify,
                run: Some(self.run),
                is_weights_only,
                may_grow,
            };
            self.state.monitor().wait(&self.state.client().load(request))?;
        }
        Ok(())
    }
}
