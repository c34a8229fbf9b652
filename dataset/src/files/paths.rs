//! Which files the user's paths mean, and whether they have changed.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use crate::error::{DataError, Problem};

/// The file that marks a folder as a model's, and so as holding no data.
pub const MODEL_CONFIG_FILE: &str = "model.json";

/// The paths, with each folder replaced by the files in and below it.
pub(crate) fn expand(paths: &[PathBuf]) -> Result<Vec<PathBuf>, DataError> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let before = files.len();
        let walk = WalkDir::new(path).follow_links(true).sort_by_key(natural_order);
        for entry in walk.into_iter().filter_entry(is_data) {
            let entry = entry.map_err(|why| Problem::Io(why.into()).in_file(path))?;
            if !entry.file_type().is_dir() {
                files.push(entry.into_path());
            }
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
        && ["lock", MODEL_CONFIG_FILE].iter().any(|name| entry.path().join(name).is_file());
    entry.depth() == 0 || !(is_hidden || is_empty || is_model)
}

/// Puts `day_2` before `day_10`.
fn natural_order(entry: &DirEntry) -> Vec<(usize, Vec<u8>)> {
    let name = entry.file_name().as_encoded_bytes();
    let runs = name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run.to_vec()))
        .collect()
}

/// Tells one version of a file from another.
#[derive(Debug, PartialEq)]
pub(crate) struct FileVersion {
    pub(crate) bytes: u64,
    modified: Option<SystemTime>,
}

impl FileVersion {
    /// Does not open the file, because opening a pipe can block for ever.
    pub(crate) fn of(path: &Path) -> Result<FileVersion, DataError> {
        match path.metadata() {
            Ok(file) if file.is_file() => {
                Ok(FileVersion { bytes: file.len(), modified: file.modified().ok() })
            }
            Ok(_) => Err(Problem::NotAFile.in_file(path)),
            Err(error) => Err(Problem::Io(error).in_file(path)),
        }
    }
}
