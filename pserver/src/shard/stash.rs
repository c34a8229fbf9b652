//! Copies of tables that a job can go back to. Unlike checkpoints, they need no shared folder.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use rowferry_kernels::Executor;
use rowferry_table::{Layer, RowFile};
use tonic::Status;

use super::storage::{Leeway, SavedFiles, Storage};
use crate::catalog::Entry;
use crate::proto::{Position, StashRequest};
use crate::round::Job;

/// A file with no name.
pub(crate) struct Stash {
    pub file: File,
    pub contents: RowFile,
    /// As the job gave it.
    pub folder: String,
}

impl Stash {
    pub(crate) fn create(
        storage: &Storage,
        folder: String,
        fill: impl FnOnce(&File) -> io::Result<RowFile>,
    ) -> Result<Self, Status> {
        let path = match storage {
            Storage::Anywhere => PathBuf::from(&folder),
            Storage::Under(root) => root.clone(),
            Storage::None => std::env::temp_dir(),
        };
        let write = || {
            fs::create_dir_all(&path)?;
            let file = tempfile::tempfile_in(&path)?;
            let contents = RowFile { name: file.as_raw_fd().to_string(), ..fill(&file)? };
            Ok(Self { file, contents, folder })
        };
        write().map_err(|why: io::Error| {
            Status::permission_denied(format!(
                "cannot keep a copy of a table in {}: {why}; make room there, or use checkpoints",
                path.display()
            ))
        })
    }
}

pub(super) fn answer(
    storage: &Storage,
    entry: &Entry,
    job: &Job,
    request: StashRequest,
    executor: &Executor,
) -> Result<(), Status> {
    // A repeat waits here for the call that it repeats.
    let mut stashes = job.stashes.lock();
    let name = entry.name();
    let Some(version) = request.restore_as else {
        // The earlier copy goes first, to make room.
        stashes.remove(name);
        let table = entry.read()?;
        let Position { shard, shards } = entry.position;
        let fill = |file: &File| table.write_to(file, shard, shards, false, executor);
        stashes.insert(name.to_owned(), Arc::new(Stash::create(storage, request.folder, fill)?));
        return Ok(());
    };
    let lacking = || Status::failed_precondition(format!("table {name:?} was not stashed here"));
    let file = &stashes.get(name).ok_or_else(lacking)?.contents;
    let layers = [Layer { folder: "/proc/self/fd".to_owned(), files: vec![file.clone()] }];
    let declared = entry.declared.lock().clone();
    let saved = SavedFiles::open(&Storage::Anywhere, entry, &declared, &layers, Leeway::default())?;
    entry.begin_change(Some(&job.lease))?;
    entry.history.lock().restart(0);
    saved.replace(entry, executor)?;
    entry.table.write().checkpoint.clear();
    entry.history.lock().restart(version);
    Ok(())
}
