//! What a folder's checkpoints hold, and whether they are whole, found without a job.

#![allow(missing_docs)]

use std::collections::{HashMap, HashSet};
use std::path::Path;

use rowferry_kernels::Executor;
use serde::Serialize;

use super::dense_file::DenseFile;
use super::folder::{Folder, name_of, number_of};
use super::manifest::{Manifest, TableEntry};
use super::saved_table::{all_cores, open_layer, unreadable};
use crate::{Error, Result};

/// One checkpoint. If its manifest cannot be read, only the name and the problem are known.
#[derive(Default, Serialize)]
pub struct Inspection {
    pub name: String,
    pub step: Option<u64>,
    /// The checkpoint that this one holds the changes to.
    pub base: Option<String>,
    pub bytes: u64,
    pub tables: Vec<InspectedTable>,
    pub dense_weights: usize,
    pub verified: bool,
    pub problem: Option<String>,
}

/// One table of a checkpoint. `rows` counts the whole table, also in an increment.
#[derive(Serialize)]
pub struct InspectedTable {
    pub name: String,
    pub width: u32,
    pub optimizer: &'static str,
    pub rows: u64,
    pub shards: usize,
    pub bytes: u64,
}

/// Reads all of the checkpoint at `path`, or of each in the folder at `path`, oldest first.
pub fn inspect(path: &Path) -> Result<Vec<Inspection>> {
    let whole = path.canonicalize().map_err(Error::cannot(format!("read {}", path.display())))?;
    let single = number_of(&whole).zip(whole.parent());
    let folder = Folder::at(single.map_or(path, |(_, parent)| parent))?;
    let numbers = if let Some((number, _)) = single { vec![number] } else { folder.numbers()? };
    if numbers.is_empty() {
        return Err(Error::invalid(format!("{} holds no checkpoint", path.display())));
    }
    let executor = all_cores()?;
    let mut results = HashMap::new();
    let inspect = |number| {
        let mut verify = || {
            let chain = folder.chain(number)?;
            DenseFile::read(&folder.path_of(number), &chain[chain.len() - 1])?;
            for link in &chain {
                let verify = || verify_rows(&folder, link, &executor);
                results.entry(link.number).or_insert_with(verify).clone()?;
            }
            Ok::<_, Error>(())
        };
        let problem = verify().err().map(|error| error.to_string());
        let found = Manifest::read(&folder.path_of(number)).map(describe).unwrap_or_default();
        Inspection { name: name_of(number), verified: problem.is_none(), problem, ..found }
    };
    let mut found: Vec<Inspection> = numbers.into_iter().map(inspect).collect();
    // A job that is running may have removed one meanwhile.
    let still_there: HashSet<String> = folder.numbers()?.into_iter().map(name_of).collect();
    found.retain(|found| found.verified || still_there.contains(&found.name));
    found.reverse();
    Ok(found)
}

fn verify_rows(folder: &Folder, manifest: &Manifest, executor: &Executor) -> Result<()> {
    for table in &manifest.tables {
        for source in open_layer(&folder.path_of(manifest.number), table)? {
            source.verify(executor).map_err(unreadable)?;
        }
    }
    Ok(())
}

fn describe(manifest: Manifest) -> Inspection {
    let table = |table: &TableEntry| InspectedTable {
        name: table.declared.name.clone(),
        width: table.declared.width,
        optimizer: table.declared.rule().label(),
        rows: table.files.iter().map(|file| file.rows).sum(),
        shards: table.files.len(),
        bytes: table.bytes(),
    };
    Inspection {
        step: Some(manifest.step),
        base: manifest.base.map(|base| name_of(base.number)),
        bytes: manifest.row_bytes() + manifest.dense_bytes,
        tables: manifest.tables.iter().map(table).collect(),
        dense_weights: manifest.dense.iter().map(|dense| dense.len).sum(),
        ..Inspection::default()
    }
}
