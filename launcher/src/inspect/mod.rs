//! `rowferry inspect`.

mod checkpoints;
mod data;

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
pub(crate) use data::summary;

use crate::arguments::Inspect;

pub(crate) fn run(arguments: &Inspect) -> Result<u8> {
    match &arguments.paths[..] {
        [path] if holds_checkpoints(path) => checkpoints::run(path, arguments.json),
        _ => data::run(arguments),
    }
}

/// Whether it is a job's folder or one of its checkpoints, whole or not.
fn holds_checkpoints(path: &Path) -> bool {
    let is_marker = |name: &OsStr| {
        name == "lock"
            || name == "dense.safetensors"
            || name.to_string_lossy().starts_with("checkpoint-")
    };
    if path.is_dir() && path.file_name().is_some_and(is_marker) {
        return true;
    }
    path.read_dir()
        .is_ok_and(|entries| entries.flatten().any(|entry| is_marker(&entry.file_name())))
}
