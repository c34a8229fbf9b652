//! Recognizes tables whose log says which of their files count.

use std::path::Path;

use crate::error::{DataError, Problem};

/// Refuses the root of such a table.
pub(super) fn check_folder(folder: &Path) -> Result<(), DataError> {
    let has_iceberg_metadata = || {
        let mut entries = folder.join("metadata").read_dir().into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().to_string_lossy().contains(".metadata.json"))
    };
    let format = if folder.join("_delta_log").is_dir() {
        "a Delta"
    } else if folder.join(".hoodie").is_dir() {
        "a Hudi"
    } else if has_iceberg_metadata() {
        "an Iceberg"
    } else {
        return Ok(());
    };
    Err(Problem::Lakehouse { format }.in_file(folder))
}

/// Refuses a folder that is anywhere in one.
pub(super) fn check_ancestors(folder: &Path) -> Result<(), DataError> {
    let folder = Path::new(".").join(folder);
    for ancestor in folder.canonicalize().unwrap_or(folder).ancestors() {
        check_folder(ancestor)?;
    }
    Ok(())
}
