//! Writes a file so that the old one stays until the new one is whole.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{Error, Result};

/// As for `File::create`, before the umask. A temporary file would be for its owner alone.
const MODE: u32 = 0o666;

pub(crate) fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut file = tempfile::Builder::new()
            .suffix(".partial")
            .permissions(Permissions::from_mode(MODE))
            .tempfile_in(path.with_file_name("."))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(Error::writing(path))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn it_leaves_only_an_ordinary_file_even_after_a_failure() {
        let folder = tempfile::tempdir().unwrap();
        let (path, taken) = (folder.path().join("file"), folder.path().join("folder"));
        fs::write(&path, "old").and_then(|()| fs::create_dir(&taken)).unwrap();
        let ordinary = path.metadata().unwrap().permissions();

        replace(&path, "new").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
        assert_eq!(path.metadata().unwrap().permissions(), ordinary);
        assert!(matches!(replace(&taken, "new"), Err(Error::CannotWrite { .. })));
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    }
}
