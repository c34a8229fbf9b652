//! Reading and writing whole files, with errors that tell damage from a file that is out of reach.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use rowferry_pserver::{is_damage, sync_folder};

use crate::{Error, Result};

pub(super) fn damaged(path: &Path, why: impl Display) -> Error {
    Error::damage(format!("{}: {why}", path.display()))
}

/// Checks that a file is as long as it was when it was saved.
pub(super) fn check_length(path: &Path, found: u64, expected: u64) -> Result<()> {
    if found != expected {
        return Err(damaged(path, format_args!("it has {found} bytes, but had {expected}")));
    }
    Ok(())
}

pub(super) fn read_file(path: &Path) -> Result<Vec<u8>> {
    // Opening a pipe could block for ever.
    if !path.metadata().map_err(unreadable(path))?.is_file() {
        return Err(damaged(path, "it is no file"));
    }
    fs::read(path).map_err(unreadable(path))
}

/// For `map_err`.
pub(super) fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |why| if is_damage(&why) { damaged(path, why) } else { Error::on_disk("read", path)(why) }
}

pub(super) fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let file = File::create_new(path);
    file.and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()))
        .map_err(Error::on_disk("write", path))
}

pub(super) fn sync(folder: &Path) -> Result<()> {
    sync_folder(folder).map_err(Error::on_disk("sync", folder))
}

pub(super) fn warn(warning: impl Display) {
    rowferry_cluster::supervisor::log(format_args!("warning: {warning}"));
}
