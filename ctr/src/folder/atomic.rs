//! Writes a file so that the old one stays until the new one is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::error::{Error, Result};

/// The caller must hold the folder's lock. The next write removes what a killed process left.
pub(crate) fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let write = || -> io::Result<()> {
        let mut file = File::create(&partial)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&partial, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).map_err(Error::writing(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_leaves_only_an_ordinary_file_even_after_a_failure() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let taken = folder.path().join("folder");
        fs::write(&path, "old").and_then(|()| fs::create_dir(&taken)).unwrap();
        let ordinary = path.metadata().unwrap().permissions();

        write_atomically(&path, "new").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
        assert_eq!(path.metadata().unwrap().permissions(), ordinary);
        assert!(matches!(write_atomically(&taken, "new"), Err(Error::CannotWrite { .. })));
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    }
}
