//! `rowferry inspect`.

mod checkpoints;
mod data;

use std::path::Path;

use anyhow::Result;
pub(crate) use data::outline;

use crate::arguments::Inspect;

pub(crate) fn run(arguments: &Inspect) -> Result<u8> {
    match &arguments.paths[..] {
        [path] if holds_checkpoints(path) => checkpoints::run(path, arguments.json),
        _ => data::run(arguments),
    }
}

/// Whether it is a job's folder or one of its checkpoints, whole or not.
fn holds_checkpoints(path: &Path) -> bool {
    let entries = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut names = entries.chain(path.file_name().filter(|_| path.is_dir()).map(Into::into));
    names.any(|name| {
        name == "lock"
            || name == "dense.safetensors"
            || name.to_string_lossy().starts_with("checkpoint-")
    })
}
