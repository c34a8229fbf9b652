//! The file that says what a checkpoint holds. `docs/checkpoints.md` specifies it.

use std::path::Path;

use rowferry_pserver::proto::{self, RowFile};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64;

use super::files::{damaged, read_file, write_file};
use crate::optimizer::Kind;
use crate::{Error, Result};

const NAME: &str = "manifest.json";
pub(super) const DENSE_FILE: &str = "dense.safetensors";
/// Version 1 is the same, without `best`, the rules that move idle rows, and their history.
const VERSION: u64 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// Random, so that an increment cannot be paired with another base of the same number.
    pub id: u64,
    pub number: u64,
    /// The same in all restarts of a job, and in the jobs that resume it.
    pub run: u64,
    pub step: u64,
    /// The checkpoint since which this one holds the changes to rows. A full one has none.
    pub base: Option<Base>,
    /// This one or an earlier one, which stays for as long as this does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<Base>,
    pub tables: Vec<TableEntry>,
    pub dense: Vec<SavedDense>,
    pub dense_bytes: u64,
    pub dense_checksum: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Base {
    pub id: u64,
    pub number: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TableEntry {
    pub declared: proto::Table,
    /// In shard order.
    pub files: Vec<RowFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedDense {
    pub name: String,
    pub len: usize,
    pub optimizer: Kind,
    pub steps: u64,
}

/// All that a later version must keep for an earlier one to refuse it clearly.
#[derive(Deserialize)]
struct Versioned {
    rowferry_checkpoint: u64,
}

#[derive(Serialize, Deserialize)]
struct Sealed {
    rowferry_checkpoint: u64,
    checksum: u64,
    contents: Box<RawValue>,
}

impl Manifest {
    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let seal = || {
            let contents = RawValue::from_string(serde_json::to_string_pretty(self)?)?;
            let checksum = xxh3_64(contents.get().as_bytes());
            serde_json::to_vec(&Sealed { rowferry_checkpoint: VERSION, checksum, contents })
        };
        write_file(&folder.join(NAME), &seal().map_err(Error::cannot("describe the checkpoint"))?)
    }

    /// A newer format is an error of kind `Invalid`, so that no earlier checkpoint takes its place.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(NAME);
        let text = read_file(&path)?;
        let malformed = |why| damaged(&path, format_args!("it is no manifest: {why}"));
        let version =
            serde_json::from_slice::<Versioned>(&text).map_err(malformed)?.rowferry_checkpoint;
        if version > VERSION {
            return Err(Error::invalid(format!(
                "{} has format version {version}, and this rowferry reads up to {VERSION}; upgrade rowferry",
                path.display()
            )));
        }
        let Sealed { checksum, contents, .. } = serde_json::from_slice(&text).map_err(malformed)?;
        if version == 0 || xxh3_64(contents.get().as_bytes()) != checksum {
            return Err(damaged(&path, "it was altered"));
        }
        let manifest: Self = serde_json::from_str(contents.get()).map_err(malformed)?;
        if !manifest.tables.iter().all(TableEntry::has_all_shards) {
            return Err(damaged(&path, "it does not list one file for each shard"));
        }
        Ok(manifest)
    }

    /// The name and length of each file beside the manifest.
    pub(super) fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        let rows = self.tables.iter().flat_map(|table| &table.files);
        rows.map(|file| (&*file.name, file.bytes)).chain([(DENSE_FILE, self.dense_bytes)])
    }

    pub(super) fn row_bytes(&self) -> u64 {
        self.tables.iter().map(TableEntry::bytes).sum()
    }

    pub(super) fn table(&self, name: &str) -> Option<&TableEntry> {
        self.tables.iter().find(|table| table.declared.name == name)
    }

    pub(super) fn table_names(&self) -> Vec<String> {
        self.tables.iter().map(|table| table.declared.name.clone()).collect()
    }
}

impl TableEntry {
    pub(super) fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).sum()
    }

    fn has_all_shards(&self) -> bool {
        let shards = self.files.len() as u32;
        let expected = (0..shards).map(|shard| Some(proto::Position { shard, shards }));
        shards > 0 && self.files.iter().map(|file| file.position).eq(expected)
    }
}
