//! The folder that an export writes, whose files appear only once all are whole.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use crate::error::{Error, Result};

/// Where the files are written. While it is there, the export has not ended.
const PARTIAL: &str = "export.partial";

/// Has `write` make some of the `names` in the folder that it is given, and then moves them to
/// `folder` in that order. What an export that was cut short has left is replaced.
pub(super) fn write_whole(
    folder: &Path,
    names: &[&str],
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let partial = folder.join(PARTIAL);
    let existing = || names.iter().find(|name| folder.join(name).exists());
    let refuse = |why: String| {
        Err(Error::Refused(format!("{} {why}; export to another folder", folder.display())))
    };
    if let Some(name) = existing()
        && !partial.exists()
    {
        return refuse(format!("has a {name} already"));
    }
    let lock = fs::create_dir_all(&partial).and_then(|()| File::create(partial.join("lock")));
    let lock = lock.map_err(Error::writing(folder))?;
    // Some network file systems have no locks.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return refuse("is being written by another export".to_owned());
    }
    for name in names {
        let _ = fs::remove_file(partial.join(name));
    }
    let result = write(&partial).and_then(|()| {
        let written = || names.iter().filter(|name| partial.join(name).exists());
        for path in written().map(|name| partial.join(name)) {
            File::open(&path).and_then(|file| file.sync_all()).map_err(Error::writing(&path))?;
        }
        let publish = |name| fs::rename(partial.join(name), folder.join(name));
        written().try_for_each(publish).map_err(Error::writing(folder))
    });
    if result.is_ok() || existing().is_none() {
        // NFS cannot remove a folder with an open file.
        drop(lock);
        fs::remove_dir_all(&partial).map_err(Error::writing(&partial))?;
    }
    result
}
