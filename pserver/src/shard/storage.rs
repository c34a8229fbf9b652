//! Saving a shard's tables to files, and loading them back.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLockUpgradableReadGuard;
use rowferry_kernels::Executor;
use rowferry_table::{Layer, RowFile, Rule, Source, Table, WhenFull, Written, partitions_of};
use tonic::{Code, Status};
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::{Entry, Lease, Owner};
use crate::host::is_damage;
use crate::proto::{self, LoadRequest, Position, PublishRequest, SaveReply, SaveRequest};

/// Where callers may have a shard write and read checkpoints.
#[derive(Clone, Debug)]
pub enum Storage {
    None,
    /// In this folder and below it. The path must be canonical.
    Under(PathBuf),
    /// Anywhere, which suits a shard that only its own job can call.
    Anywhere,
}

pub(super) fn cannot_write(path: &Path, why: io::Error) -> Status {
    let path = path.display();
    match why.kind() {
        io::ErrorKind::AlreadyExists => Status::already_exists(format!(
            "{path} exists, and a save never overwrites a file; save to another folder"
        )),
        _ => Status::permission_denied(format!("cannot write {path}: {why}")),
    }
}

fn cannot_read(error: io::Error) -> Status {
    let code = if is_damage(&error) { Code::DataLoss } else { Code::PermissionDenied };
    Status::new(code, error.to_string())
}

impl Storage {
    fn resolve(&self, folder: &str) -> Result<PathBuf, Status> {
        let root = match self {
            Self::Anywhere => Path::new("/"),
            Self::Under(root) => root,
            Self::None => {
                let why = "this server keeps no checkpoints; start it with --checkpoint-root DIR";
                return Err(Status::invalid_argument(why));
            }
        };
        let outside = || {
            let root = root.display();
            let why = format!("{folder} is not under {root}, this server's --checkpoint-root");
            Err(Status::invalid_argument(why))
        };
        match Path::new(folder).canonicalize() {
            Ok(folder) if folder.starts_with(root) => Ok(folder),
            Ok(_) => outside(),
            // Whether something exists outside the root is none of a caller's business.
            Err(_) if !Path::new(folder).starts_with(root) || folder.contains("/..") => outside(),
            Err(why) => Err(Status::permission_denied(format!(
                "{folder}: {why}; every host of the job must see the checkpoints at this path"
            ))),
        }
    }
}

/// Runs `work` to its end on threads of its own, so that the shard goes on answering meanwhile.
pub(super) async fn on_own_threads<T: Send + 'static>(
    threads: usize,
    work: impl FnOnce(&Executor) -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let run = move || {
        let executor = Executor::named("rf-storage", threads).map_err(cannot_read);
        sender.send(executor.and_then(|executor| work(&executor)))
    };
    std::thread::Builder::new().name("rf-storage".to_owned()).spawn(run).map_err(cannot_read)?;
    receiver.await.map_err(|error| Status::internal(error.to_string()))?
}

/// Where a shard's `number`-th table goes in `folder`.
pub(super) fn file_path(folder: &Path, number: usize, entry: &Entry, epoch: u64) -> PathBuf {
    let Position { shard, shards } = entry.position;
    let epoch = if epoch == 0 { String::new() } else { format!(".epoch-{epoch}") };
    folder.join(format!("table-{number}.shard-{shard}-of-{shards}{epoch}.safetensors"))
}

pub(super) fn save(
    storage: &Storage,
    entries: &[Arc<Entry>],
    request: &SaveRequest,
    executor: &Executor,
) -> Result<SaveReply, Status> {
    let folder = storage.resolve(&request.folder)?;
    let mut files = Vec::new();
    if entries.is_empty() {
        let probe = || {
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(b"probe").and_then(|()| file.as_file().sync_all())
        };
        probe().map_err(|why| cannot_write(&folder, why))?;
    }
    for (number, entry) in entries.iter().enumerate() {
        match save_table(
            entry,
            file_path(&folder, number, entry, request.epoch),
            request,
            executor,
        )? {
            Some(file) => files.push(file.into()),
            None => return Ok(SaveReply { files: Vec::new(), needs_full: true }),
        }
    }
    Ok(SaveReply { files, needs_full: false })
}

/// `None` if the table does not know what has changed since the request's base.
fn save_table(
    entry: &Entry,
    path: PathBuf,
    &SaveRequest { caller, checkpoint, base, run, .. }: &SaveRequest,
    executor: &Executor,
) -> Result<Option<RowFile>, Status> {
    // A repeat waits here for the call that it repeats.
    let table = entry.table.upgradable_read();
    entry.check_is_not_loading()?;
    let earlier = table.written.as_ref();
    match earlier.filter(|it| it.checkpoint == checkpoint && it.path == path && path.exists()) {
        Some(earlier) if earlier.base == base => return Ok(Some(earlier.file.clone())),
        // Another shard could write no increment, so this one's is taken back.
        Some(_) if base.is_none() => {
            fs::remove_file(&path).map_err(|why| cannot_write(&path, why))?
        }
        _ => {}
    }
    if base.is_some_and(|base| !table.knows_changes_since(base)) {
        return Ok(None);
    }
    let Position { shard, shards } = entry.position;
    let file = table.save(&path, shard, shards, base.is_some(), executor);
    let file = file.map_err(|why| cannot_write(&path, why))?;
    tracing::info!(table = ?entry.name(), rows = file.rows, to = ?path, "saved a table");
    let written = Written { checkpoint, base, path, file: file.clone() };
    RwLockUpgradableReadGuard::upgrade(table).note_saved(written);
    let job = caller.unwrap_or_default().job;
    if let Some(owner) = entry.ownership.lock().owner.as_mut().filter(|owner| owner.job == job) {
        owner.run = run.unwrap_or(job);
        owner.is_borrowed = false;
    }
    Ok(Some(file))
}

/// Notes which tables a whole checkpoint now has as they are.
pub(super) fn publish(
    storage: &Storage,
    entries: &[Arc<Entry>],
    request: &PublishRequest,
) -> Result<(), Status> {
    let folder = storage.resolve(&request.folder)?.display().to_string();
    // Other jobs' tables may be in a long save, which a writer would wait for.
    for entry in entries.iter().filter(|it| it.table.read().is_written_for(request.checkpoint)) {
        entry.table.write().note_published(request.checkpoint, &folder);
    }
    Ok(())
}

fn newest_files(layers: &[Layer]) -> &[RowFile] {
    layers.last().map_or(&[], |layer| &layer.files)
}

/// The files of a saved table that fit a table of this shard. Only their heads have been read.
pub(super) struct SavedFiles {
    layers: Vec<Vec<Source>>,
    steps: u64,
    /// The files that have this shard's rows.
    own: Vec<Layer>,
    is_weights_only: bool,
}

/// How a table may differ from the one that was saved.
#[derive(Clone, Copy, Default)]
pub(super) struct Leeway {
    is_weights_only: bool,
    may_grow: bool,
}

impl SavedFiles {
    pub(super) fn open(
        storage: &Storage,
        entry: &Entry,
        declared: &proto::Table,
        layers: &[Layer],
        leeway: Leeway,
    ) -> Result<Self, Status> {
        let saved = declared.to_spec().map_err(Status::invalid_argument)?;
        // A frozen table takes the weights, and leaves the optimizer's state.
        let is_weights_only = leeway.is_weights_only || entry.spec.rule == Rule::None;
        let mut needed = saved.clone();
        if is_weights_only {
            needed.rule = entry.spec.rule;
            needed.initial_accumulator = entry.spec.initial_accumulator;
        }
        if leeway.may_grow && saved.height.is_some() {
            needed.height = entry.spec.height.max(saved.height);
        }
        // A table that a cap has refused may go on by spilling.
        if entry.spec.when_full == WhenFull::Spill && needed.when_full == WhenFull::Refuse {
            needed.max_bytes = None;
        }
        if let Some((then, now)) =
            needed.without_spill().difference(&entry.spec.clone().without_spill())
        {
            return Err(Status::invalid_argument(format!(
                "table {:?} was saved with {then}, but now has {now}; declare it as it was",
                entry.name()
            )));
        }
        let own = partitions_of(entry.position.shard as usize, entry.position.shards as usize);
        let mut sources = Vec::new();
        let mut own_layers = Vec::new();
        for Layer { folder, files } in layers {
            let folder = storage.resolve(folder)?;
            let opened = Source::open_all(&folder, files, &saved, &own).map_err(cannot_read)?;
            let files = opened.iter().map(|source| source.entry.clone()).collect();
            own_layers.push(Layer { folder: folder.display().to_string(), files });
            sources.push(opened);
        }
        let newest = newest_files(layers);
        let mut rows = 0u64;
        let mut partitions = 0;
        for file in newest {
            rows = rows.saturating_add(file.rows);
            partitions += partitions_of(file.shard as usize, file.shards as usize).len() as u64;
        }
        let rows = rows.saturating_mul(own.len() as u64) / partitions.max(1);
        entry.table.read().check_room_for(rows).map_err(Status::invalid_argument)?;
        let steps = newest.first().map_or(0, |file| file.steps);
        Ok(Self { layers: sources, steps, own: own_layers, is_weights_only })
    }

    /// Replaces the table's rows. If that fails, it is left with none rather than some.
    pub(super) fn replace(&self, entry: &Entry, executor: &Executor) -> Result<(), Status> {
        // The old rows go first, to make room. Reads are refused, and not held up, until the new are in.
        let _loading = entry.loading.lock();
        let name = entry.name();
        let replaced_rows = entry.table.read().stored_rows();
        let mut table = entry.table.write().empty();
        let load = if self.is_weights_only { Table::load_weights } else { Table::load };
        if let Err(error) = load(&mut table, &self.layers, self.steps, executor) {
            table.empty();
            tracing::error!(table = ?name, rows = replaced_rows, %error, "lost rows in a failed load");
            return Err(Status::internal(format!("table {name:?} is now empty: {error}")));
        }
        let rows = table.stored_rows();
        let from = self.own.last().map_or("", |layer| &layer.folder);
        tracing::info!(table = ?name, rows, ?from, replaced_rows, "loaded a table");
        table.checkpoint.clone_from(&self.own);
        std::mem::replace(&mut *entry.table.write(), table).empty();
        Ok(())
    }
}

pub(super) fn load(
    storage: &Storage,
    entry: &Entry,
    job: &Arc<Lease>,
    request: LoadRequest,
    executor: &Executor,
) -> Result<(), Status> {
    let owner = Owner::new(job.caller.job, request.run.unwrap_or(job.caller.job));
    entry.check_may_replace(&entry.table.read(), owner)?;
    let layers: Vec<Layer> = request.layers.into_iter().map(Into::into).collect();
    let leeway = Leeway { is_weights_only: request.is_weights_only, may_grow: request.may_grow };
    let declared = request.table.unwrap_or_default();
    let saved = SavedFiles::open(storage, entry, &declared, &layers, leeway)?;
    if request.only_verify {
        let mut sources = saved.layers.iter().flatten();
        return sources.try_for_each(|source| source.verify(executor)).map_err(cannot_read);
    }
    entry.begin_change(Some(job))?;
    entry.leave_second_behind(job)?;
    entry.ownership.lock().owner = Some(Owner { is_borrowed: true, ..owner });
    entry.history.lock().restart(0);
    saved.replace(entry, executor)?;
    // Each shard's file of the last layer is listed to all, so all come to the same version.
    let checksums: Vec<u64> = newest_files(&layers).iter().map(|file| file.head_checksum).collect();
    entry.history.lock().restart(xxh3_64(bytemuck::cast_slice(&checksums)));
    Ok(())
}
