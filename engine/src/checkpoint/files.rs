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

pub(super) fn read_file(path: &Path) -> Result<Vec<u8>> {
    // Opening a pipe could block for ever.
    let read = || {
        if path.metadata()?.is_file() {
            fs::read(path)
        } else {
            Err(io::Error::new(io::ErrorKind::InvalidData, "it is no file"))
        }
    };
    read().map_err(unreadable(path))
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

/// Says so on stderr, where a closed pipe is no reason to fail.
pub(super) fn warn(warning: impl Display) {
    let _ = io::stderr().write_all(format!("warning: {warning}\n").as_bytes());
}
