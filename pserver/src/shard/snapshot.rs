//! What a server writes when it stops, and reads when it starts again. `docs/servers.md` has the format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tonic::Status;
use xxhash_rust::xxh3::xxh3_64;

use super::state::Shard;
use super::storage::{Leeway, SavedFiles, Storage, cannot_write, file_path};
use crate::catalog::{CHANGED, CopyStanding, DROPPED, Owner, Restored};
use crate::host::{FolderLock, sync_folder};
use crate::proto::{self, Layer, Position, RowFile, Standing};
use crate::protocol::history::History;

const VERSION: u64 = 1;
/// The folder of the second replica's files, within a snapshot.
const SECOND: &str = "replica-1";
const PREFIX: &str = "snapshot-";
/// Written last.
const INDEX: &str = "tables.json";
/// There from a server's start until it has saved.
const RUNNING: &str = "running";

#[derive(Serialize, Deserialize)]
struct Index {
    rowferry_snapshot: u64,
    #[serde(default)]
    checksum: u64,
    tables: Option<Box<RawValue>>,
}

#[derive(Serialize, Deserialize)]
struct SavedTable {
    declared: proto::Table,
    file: RowFile,
    owner: Option<Owner>,
    saved_in: Vec<Layer>,
    history: History,
    #[serde(default)]
    standing: Standing,
    #[serde(default)]
    replica: usize,
}

/// The folder in which one server keeps its rows while it is stopped.
pub struct Snapshots {
    folder: PathBuf,
    /// The snapshots that were there at the start. Any other is not this server's to remove.
    earlier: Vec<u64>,
    running: FolderLock,
}

fn refused(status: Status) -> io::Error {
    io::Error::other(status.message().to_owned())
}

fn path_of(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{PREFIX}{number:06}"))
}

/// The snapshots in `folder`, whole or not, oldest first.
fn numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(folder)? {
        if let Some(suffix) = entry?.file_name().to_string_lossy().strip_prefix(PREFIX)
            && let Ok(number) = suffix.parse::<u32>()
        {
            numbers.push(u64::from(number));
        }
    }
    numbers.sort_unstable();
    Ok(numbers)
}

impl Snapshots {
    /// Takes `folder` for this server, and fills the empty `shard` with what it holds.
    pub fn restore(folder: PathBuf, shard: &Shard) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let marker = folder.join(RUNNING);
        let has_crashed = marker.try_exists()?;
        let running = FolderLock::take(&marker)?;
        let running = running.ok_or_else(|| io::Error::other("another server is using it"))?;
        let earlier = numbers(&folder)?;
        if has_crashed {
            tracing::error!(
                "lost rows: this server last ended without saving, so what jobs changed since its \
                 stop before that is gone, unless a checkpoint has it"
            );
        }
        let restore = || {
            for &number in earlier.iter().rev() {
                let path = path_of(&folder, number);
                // Only a crash leaves a snapshot without its index.
                if !has_crashed || path.join(INDEX).try_exists()? {
                    return read(&path, shard);
                }
            }
            sync_folder(&folder)
        };
        if let Err(error) = restore() {
            // No row has changed, so the next start must not take this for a crash.
            if !has_crashed {
                let _ = fs::remove_file(&marker);
            }
            return Err(error);
        }
        Ok(Self { folder, earlier, running })
    }

    /// Writes all tables of a `shard` that has been closed, and then removes the earlier snapshots.
    pub fn save(self, shard: &Shard) -> io::Result<()> {
        let has_tables = shard.replicas().any(|replica| !replica.catalog.entries().is_empty());
        if has_tables {
            let path =
                path_of(&self.folder, numbers(&self.folder)?.last().map_or(1, |newest| newest + 1));
            fs::create_dir(&path)?;
            write(&path, shard).and_then(|()| sync_folder(&self.folder))?;
        }
        if self.running.is_lost() {
            return Err(io::Error::other(format!(
                "another server has taken {} meanwhile, so its snapshots are of both; give each \
                 server a --name of its own",
                self.folder.display()
            )));
        }
        for &number in &self.earlier {
            let path = path_of(&self.folder, number);
            if path.try_exists()? {
                fs::remove_dir_all(path)?;
            }
        }
        fs::remove_file(self.folder.join(RUNNING)).and_then(|()| sync_folder(&self.folder))?;
        if !has_tables {
            // It stays if someone else has put a file there.
            let _ = fs::remove_dir(&self.folder);
        }
        Ok(())
    }
}

fn write_tables(folder: &Path, shard: &Shard, replica: usize) -> io::Result<Vec<SavedTable>> {
    let _between_rounds = shard.catalog.applying.write();
    let mut tables = Vec::new();
    for (number, entry) in shard.catalog.entries().iter().enumerate() {
        let _loaded = entry.loading.lock();
        let table = entry.table.read();
        let path = file_path(folder, number, entry, 0);
        let Position { shard: own, shards } = entry.position;
        let file = table.save(&path, own, shards, false, shard.executor());
        let file = file.map_err(|why| refused(cannot_write(&path, why)))?;
        tracing::info!(table = ?entry.name(), rows = file.rows, to = ?folder, "saved a table");
        let CopyStanding { known: mut standing, job } = *entry.standing.lock();
        // A job that is still there goes on with the other copy.
        standing.is_fenced |=
            !standing.is_alone && job.is_some_and(|it| shard.jobs.get(it.job).is_some());
        tables.push(SavedTable {
            declared: entry.declared.lock().clone(),
            file: file.into(),
            owner: entry.ownership.lock().owner,
            saved_in: table.checkpoint.iter().cloned().map(Into::into).collect(),
            history: *entry.history.lock(),
            standing,
            replica,
        });
    }
    Ok(tables)
}

fn write(folder: &Path, shard: &Shard) -> io::Result<()> {
    let mut tables = write_tables(folder, shard, 0)?;
    if let Some(second) = shard.second() {
        let folder = folder.join(SECOND);
        fs::create_dir(&folder)?;
        tables.extend(write_tables(&folder, second, 1)?);
        sync_folder(&folder)?;
    }
    let tables = RawValue::from_string(serde_json::to_string_pretty(&tables)?)?;
    let checksum = xxh3_64(tables.get().as_bytes());
    let index = Index { rowferry_snapshot: VERSION, checksum, tables: Some(tables) };
    let partial = folder.join(INDEX).with_extension("partial");
    let mut file = File::create_new(&partial)?;
    file.write_all(&serde_json::to_vec(&index)?).and_then(|()| file.sync_all())?;
    fs::rename(partial, folder.join(INDEX)).and_then(|()| sync_folder(folder))
}

fn read_index(path: &Path) -> io::Result<Vec<SavedTable>> {
    let Index { rowferry_snapshot: version, checksum, tables } =
        serde_json::from_slice(&fs::read(path)?)?;
    if version > VERSION {
        return Err(io::Error::other(format!(
            "it has format version {version}, and this rowferry reads up to {VERSION}; upgrade rowferry"
        )));
    }
    let tables = tables.filter(|tables| xxh3_64(tables.get().as_bytes()) == checksum);
    Ok(serde_json::from_str(tables.ok_or_else(|| io::Error::other("it was altered"))?.get())?)
}

fn read(folder: &Path, shard: &Shard) -> io::Result<()> {
    let path = folder.join(INDEX);
    let tables = read_index(&path)
        .map_err(|why| io::Error::new(why.kind(), format!("{}: {why}", path.display())))?;
    for SavedTable { declared, file, owner, saved_in, mut history, mut standing, replica } in tables
    {
        let (shard, folder) = match replica {
            0 => (shard, folder.to_owned()),
            _ => (&**shard.second_or_new(), folder.join(SECOND)),
        };
        let path = folder.join(&file.name);
        if path.with_extension(DROPPED).try_exists()? {
            continue;
        }
        let is_changed = path.with_extension(CHANGED).try_exists()?;
        shard.catalog.take_position(file.position.unwrap_or_default(), 0).map_err(refused)?;
        let entry = shard.catalog.declare(declared.clone()).map_err(refused)?;
        let layer = Layer { folder: folder.display().to_string(), files: vec![file] };
        let saved = SavedFiles::open(
            &Storage::Anywhere,
            &entry,
            &declared,
            &[layer.into()],
            Leeway::default(),
        );
        saved.and_then(|saved| saved.replace(&entry, shard.executor())).map_err(refused)?;
        // A snapshot is no checkpoint: the next stop replaces it.
        entry.table.write().checkpoint = saved_in.into_iter().map(Into::into).collect();
        entry.ownership.lock().owner = owner;
        if is_changed {
            tracing::error!(table = ?entry.name(), "lost the changes to rows since this snapshot");
            history.is_stale = true;
            standing.is_fenced |= standing.term > 0;
        }
        entry.standing.lock().known = standing;
        *entry.history.lock() = history;
        *entry.restored.lock() = Some(Restored { file: path, is_changed });
    }
    Ok(())
}
