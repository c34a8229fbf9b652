//! What checkpoints need of a file system.

use std::fs::File;
use std::io;
use std::path::Path;

/// Whether a failure to read a file shows that it is not as it was saved. Others may pass.
pub fn is_damage(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    matches!(error.kind(), InvalidData | NotFound | UnexpectedEof)
}

/// Makes a folder's entries last. File systems that cannot sync a folder do that by themselves.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match File::open(folder)?.sync_all() {
        Err(why) if matches!(why.kind(), InvalidInput | Unsupported) => Ok(()),
        outcome => outcome,
    }
}
