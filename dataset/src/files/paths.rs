//! Which files the user's paths mean.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, glob_with};
use walkdir::WalkDir;

use super::input::Input;
use super::lakehouse;
use crate::error::{DataError, Problem};

/// The file that marks a folder as a model's, and so as holding no data.
pub const MODEL_CONFIG_FILE: &str = "model.json";

/// The paths, with each pattern replaced by its matches, and each folder by the files in and below it.
pub(crate) fn expand(paths: &[PathBuf]) -> Result<Vec<Input>, DataError> {
    let mut inputs = Vec::new();
    let mut parents = BTreeSet::new();
    for path in paths {
        for path in matches(path)? {
            if path.is_dir() {
                lakehouse::check_ancestors(&path)?;
                walk(&path, &mut inputs)?;
            } else {
                let input = Input::new(&path, 0)?;
                if !input.is_pipe {
                    parents.insert(path.parent().unwrap_or(&path).to_owned());
                }
                inputs.push(input);
            }
        }
    }
    // One file of a table is just a file, but several are most likely a shell's `*.parquet`.
    if inputs.len() > 1 {
        for parent in parents {
            lakehouse::check_ancestors(&parent)?;
        }
    }
    Ok(inputs)
}

fn matches(path: &Path) -> Result<Vec<PathBuf>, DataError> {
    let pattern = path.to_str().filter(|text| text.contains(['*', '?', '[']) && !path.exists());
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let Some(Ok(found)) = pattern.map(|pattern| glob_with(pattern, options)) else {
        return Ok(vec![path.to_owned()]);
    };
    let found: Result<Vec<PathBuf>, _> = found.collect();
    let mut found = found.map_err(|why| Problem::Io(why.into()).in_file(path))?;
    // What a wildcard has matched is left out just as it is in a folder.
    let is_named = |part: &Path| path.iter().any(|named| Some(named) == part.file_name());
    found
        .retain(|it| it.ancestors().all(|part| is_named(part) || !is_hidden(part)) && has_data(it));
    found.sort_by_cached_key(|path| path.iter().map(natural_order).collect::<Vec<_>>());
    // `**/*` matches a folder, and then its files again.
    found.dedup_by(|later, earlier| later.starts_with(earlier));
    if found.is_empty() { Err(Problem::NoMatch.in_file(path)) } else { Ok(found) }
}

fn walk(folder: &Path, inputs: &mut Vec<Input>) -> Result<(), DataError> {
    let before = inputs.len();
    let entries = WalkDir::new(folder).min_depth(1).follow_links(true);
    let entries = entries.sort_by_key(|entry| natural_order(entry.file_name())).into_iter();
    for entry in entries.filter_entry(|entry| !is_hidden(entry.path()) && has_data(entry.path())) {
        let entry = entry.map_err(|why| Problem::Io(why.into()).in_file(folder))?;
        if entry.file_type().is_dir() {
            lakehouse::check_folder(entry.path())?;
        } else {
            let input = Input::new(entry.path(), entry.depth() - 1)?;
            if input.is_pipe {
                return Err(Problem::PipeInFolder.in_file(entry.path()));
            }
            inputs.push(input);
        }
    }
    if inputs.len() == before { Err(Problem::EmptyFolder.in_file(folder)) } else { Ok(()) }
}

/// Spark and Hadoop leave `_SUCCESS` and `.crc` files beside the data. A folder `_day=1` is a partition.
fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".") || name.starts_with(b"_") && !(name.contains(&b'=') && path.is_dir())
}

/// They leave empty files too, and `--out` may be there.
fn has_data(path: &Path) -> bool {
    match path.metadata() {
        Ok(found) if found.is_file() => found.len() > 0,
        _ => !["lock", MODEL_CONFIG_FILE].iter().any(|name| path.join(name).is_file()),
    }
}

/// Puts `day_2` before `day_10`.
fn natural_order(name: &OsStr) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_encoded_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run.to_vec()))
        .collect()
}
