//! Saving a shard's tables to files, and loading them back.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLockUpgradableReadGuard;
use rowferry_kernels::Crew;
use tonic::{Code, Status};

use super::catalog::Entry;
use crate::placement::PARTITIONS;
use crate::proto::{self, Layer, LoadRequest, Position, RowFile, Rule, SaveReply, SaveRequest};
use crate::table::{Source, Spec};

/// Where callers may have a shard write and read checkpoints.
#[derive(Clone, Debug)]
pub enum Storage {
    /// Nowhere.
    None,
    /// In this folder and below it. The path must be canonical.
    Under(PathBuf),
    /// Anywhere, which suits a shard that only its own job can call.
    Anywhere,
}

/// Whether a failure to read a file shows that it is not as it was saved. Others may pass.
pub fn is_damage(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    matches!(error.kind(), InvalidData | NotFound | UnexpectedEof)
}

fn lost(error: io::Error) -> Status {
    let code = if is_damage(&error) { Code::DataLoss } else { Code::PermissionDenied };
    Status::new(code, error.to_string())
}

impl Storage {
    fn admit(&self, folder: &str) -> Result<PathBuf, Status> {
        let root = match self {
            Self::Anywhere => Path::new("/"),
            Self::Under(root) => root,
            Self::None => {
                return Err(Status::invalid_argument(
                    "this server keeps no checkpoints; start it with --checkpoint-root DIR",
                ));
            }
        };
        let outside = || {
            Status::invalid_argument(format!(
                "{folder} is not under {}, this server's --checkpoint-root",
                root.display()
            ))
        };
        match Path::new(folder).canonicalize() {
            Ok(folder) => {
                Some(folder).filter(|folder| folder.starts_with(root)).ok_or_else(outside)
            }
            // Whether something exists outside the root is none of a caller's business.
            Err(_) if !Path::new(folder).starts_with(root) || folder.contains("/..") => {
                Err(outside())
            }
            Err(why) => Err(Status::permission_denied(format!(
                "{folder}: {why}; every host of the job must see the checkpoints at this path"
            ))),
        }
    }
}

/// Runs `work` to its end on threads of its own, so that the shard goes on answering meanwhile.
pub(super) async fn apart<T: Send + 'static>(
    threads: usize,
    work: impl FnOnce(&Crew) -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let run = move || sender.send(Crew::new(threads).map_err(lost).and_then(|crew| work(&crew)));
    std::thread::Builder::new().name("rf-storage".to_owned()).spawn(run).map_err(lost)?;
    receiver.await.map_err(|error| Status::internal(error.to_string()))?
}

pub(super) fn save(
    storage: &Storage,
    entries: &[Arc<Entry>],
    request: &SaveRequest,
    crew: &Crew,
) -> Result<SaveReply, Status> {
    let (folder, mut files) = (storage.admit(&request.folder)?, Vec::new());
    for (number, entry) in entries.iter().enumerate() {
        let table = entry.table.upgradable_read();
        if request.base.is_some_and(|base| !table.knows_changes_since(base)) {
            return Ok(SaveReply { files: Vec::new(), needs_full: true });
        }
        let position @ Position { shard, shards } = entry.position;
        let name = format!("table-{number}.shard-{shard}-of-{shards}.safetensors");
        let path = folder.join(&name);
        // What a repeated call finds there is replaced, and never written through.
        let _ = std::fs::remove_file(&path);
        let saved = File::create_new(&path)
            .and_then(|file| table.save(&file, request.base.is_some(), crew));
        let saved = saved.map_err(|why| {
            Status::permission_denied(format!("cannot write {}: {why}", path.display()))
        })?;
        RwLockUpgradableReadGuard::upgrade(table).note_saved(request.checkpoint);
        files.push(RowFile {
            table: entry.spec.name().to_owned(),
            name,
            position: Some(position),
            ..saved
        });
    }
    Ok(SaveReply { files, needs_full: false })
}

fn open(
    folder: &Path,
    files: &[RowFile],
    spec: &Spec,
    wanted: &Range<usize>,
) -> io::Result<Vec<Source>> {
    let open = |file: &RowFile| {
        if Path::new(&file.name).file_name() != Some(file.name.as_ref()) {
            return Err(io::Error::other(format!("{:?} is not the name of a file", file.name)));
        }
        Source::open(folder.join(&file.name), file, spec, wanted)
    };
    files.iter().map(open).filter_map(Result::transpose).collect()
}

pub(super) fn load(
    storage: &Storage,
    entry: &Entry,
    partitions: Range<usize>,
    request: LoadRequest,
    crew: &Crew,
) -> Result<(), Status> {
    let name = entry.spec.name();
    let saved = Spec::new(request.table.unwrap_or_default()).map_err(Status::invalid_argument)?;
    // A frozen table takes the weights, and leaves the optimizer's state.
    let needed =
        if entry.spec.declared.rule() == Rule::None { saved.frozen() } else { saved.clone() };
    if let Some((then, now)) = needed.difference(&entry.spec) {
        return Err(Status::invalid_argument(format!(
            "table {name:?} was saved with {then}, but now has {now}; declare it as it was"
        )));
    }
    let open = |Layer { folder, files }: &Layer| {
        open(&storage.admit(folder)?, files, &saved, &partitions).map_err(lost)
    };
    let layers: Vec<Vec<Source>> = request.layers.iter().map(open).collect::<Result<_, _>>()?;
    let newest = request.layers.last().map_or(&[][..], |layer| &layer.files);
    let rows = newest.iter().fold(0u64, |rows, file| rows.saturating_add(file.rows));
    let rows = rows.saturating_mul(partitions.len() as u64) / PARTITIONS as u64;
    entry.table.read().check_room_for(rows).map_err(Status::invalid_argument)?;
    if request.only_verify {
        return layers.iter().flatten().try_for_each(|source| source.verify(crew)).map_err(lost);
    }
    let steps = newest.first().map_or(0, |file| file.steps);
    // The old rows go first, to make room. Reads are refused, and not held up, until the new are in.
    let _loading = entry.loading.lock();
    let mut table = entry.table.write().empty();
    let loaded = table.load(&layers, steps, crew);
    std::mem::replace(&mut *entry.table.write(), table).empty();
    loaded.map_err(|error| Status::internal(format!("table {name:?} is incomplete: {error}")))
}

/// Checks all of one table's `files` in `folder`, with no shard.
pub fn verify_files(
    folder: &Path,
    table: &proto::Table,
    files: &[RowFile],
    crew: &Crew,
) -> io::Result<()> {
    let spec = Spec::new(table.clone()).map_err(io::Error::other)?;
    open(folder, files, &spec, &(0..PARTITIONS))?.iter().try_for_each(|source| source.verify(crew))
}
