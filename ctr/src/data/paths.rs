//! Which files the user's paths mean, and whether they have changed.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use super::error::{DataError, Problem};

/// The paths, with each folder replaced by the files in and below it.
pub(super) fn expand(paths: &[PathBuf]) -> Result<Vec<PathBuf>, DataError> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let before = files.len();
        for entry in WalkDir::new(path)
            .follow_links(true)
            .sort_by_key(natural_order)
            .into_iter()
            .filter_entry(is_data)
        {
            let entry = entry.map_err(|why| Problem::Io(why.into()).in_file(path))?;
            files.extend((!entry.file_type().is_dir()).then(|| entry.into_path()));
        }
        if files.len() == before {
            return Err(Problem::EmptyFolder.in_file(path));
        }
    }
    Ok(files)
}

/// Spark and Hadoop leave `_SUCCESS`, `.crc` and empty files beside the data, and `--out` may be there too.
fn is_data(entry: &DirEntry) -> bool {
    let is_hidden = entry.file_name().to_string_lossy().starts_with(['.', '_']);
    let is_empty = entry.metadata().is_ok_and(|found| found.is_file() && found.len() == 0);
    let is_model = entry.file_type().is_dir()
        && ["lock", crate::card::FILE].iter().any(|name| entry.path().join(name).is_file());
    entry.depth() == 0 || !(is_hidden || is_empty || is_model)
}

/// Puts `day_2` before `day_10`.
fn natural_order(entry: &DirEntry) -> Vec<(usize, Vec<u8>)> {
    let runs = entry
        .file_name()
        .as_encoded_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run.to_vec()))
        .collect()
}

/// Tells one version of a file from another.
#[derive(Debug, PartialEq)]
pub(super) struct Stamp {
    pub(super) bytes: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    /// Does not open the file, because opening a pipe can block for ever.
    pub(super) fn of(path: &Path) -> Result<Stamp, DataError> {
        match path.metadata() {
            Ok(file) if file.is_file() => {
                Ok(Stamp { bytes: file.len(), modified: file.modified().ok() })
            }
            Ok(_) => Err(Problem::NotAFile.in_file(path)),
            Err(error) => Err(Problem::Io(error).in_file(path)),
        }
    }
}
