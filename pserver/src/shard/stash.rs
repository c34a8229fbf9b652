//! Copies of tables that a job can go back to. Unlike checkpoints, they need no shared folder.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rowferry_kernels::Executor;
use rowferry_table::{Layer, RowFile};
use tonic::Status;

use super::storage::{Leeway, SavedFiles, Storage};
use crate::catalog::Entry;
use crate::proto::{Position, StashRequest};
use crate::round::Job;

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
        let folder = match storage {
            Storage::Anywhere => PathBuf::from(request.folder),
            Storage::Under(root) => root.clone(),
            Storage::None => std::env::temp_dir(),
        };
        stashes.insert(name.to_owned(), copy(entry, folder, executor)?);
        return Ok(());
    };
    let lacking = || Status::failed_precondition(format!("table {name:?} was not stashed here"));
    let (_, file) = stashes.get(name).ok_or_else(lacking)?;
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

fn copy(entry: &Entry, folder: PathBuf, executor: &Executor) -> Result<(File, RowFile), Status> {
    let table = entry.read()?;
    let Position { shard, shards } = entry.position;
    let write = || {
        fs::create_dir_all(&folder)?;
        let file = tempfile::tempfile_in(&folder)?;
        let written = table.write_to(&file, shard, shards, false, executor)?;
        let name = file.as_raw_fd().to_string();
        Ok((file, RowFile { name, ..written }))
    };
    write().map_err(|why: std::io::Error| {
        Status::permission_denied(format!(
            "cannot keep a copy of table {:?} in {}: {why}; make room there, or use checkpoints",
            entry.name(),
            folder.display()
        ))
    })
}
