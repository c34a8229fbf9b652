//! Marks beside a snapshot that it is out of date.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use tonic::Status;

use crate::host::sync_folder;

/// The extensions of empty files beside a table's, which say what has become of it since.
pub(crate) const CHANGED: &str = "changed";
pub(crate) const DROPPED: &str = "dropped";

/// A table's file in the snapshot that the server started from, which it would again after a crash.
pub(crate) struct Restored {
    pub file: PathBuf,
    pub is_changed: bool,
}

impl Restored {
    pub(super) fn mark(&self, extension: &str) -> Result<(), Status> {
        let path = self.file.with_extension(extension);
        match File::create(&path).and_then(|_| sync_folder(&path.with_file_name("."))) {
            // If someone has removed the snapshot, there is nothing to come back.
            Err(why) if why.kind() != io::ErrorKind::NotFound => {
                Err(Status::permission_denied(format!("cannot write {}: {why}", path.display())))
            }
            _ => Ok(()),
        }
    }
}
