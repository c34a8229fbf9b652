//! How a checkpoint's folder appears whole, and goes at once, on any file system.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::files::sync;
use super::manifest;
use crate::{Error, Result};

/// The extension of the folder in which a checkpoint is written.
pub(super) const PARTIAL: &str = "partial";
/// The extension of a file that hides the checkpoint of its name, while that is moved or removed.
pub(super) const INCOMPLETE: &str = "incomplete";

/// The directory that one checkpoint has, or will have.
pub(super) struct Directory(pub PathBuf);

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|why| if why.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(why) })
}

impl Directory {
    pub(super) fn partial(&self) -> PathBuf {
        self.0.with_extension(PARTIAL)
    }

    fn marker(&self) -> PathBuf {
        self.0.with_extension(INCOMPLETE)
    }

    fn parent(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    /// Creates the folder in which the files are written.
    pub(super) fn begin(&self) -> Result<PathBuf> {
        let partial = self.partial();
        if self.0.exists() || partial.exists() {
            return Err(Error::invalid(format!(
                "another job has begun {}; give each job a folder of its own",
                self.0.display()
            )));
        }
        fs::create_dir(&partial).map_err(Error::on_disk("create", &partial)).map(|()| partial)
    }

    /// Shows a checkpoint whose files are all synced. If it is cut short, it can be repeated.
    pub(super) fn publish(&self) -> Result<()> {
        let partial = self.partial();
        let marker = self.marker();
        if partial.exists() {
            sync(&partial)?;
            // Object stores refuse, each with an error of its own.
            if fs::rename(&partial, &self.0).is_err() {
                self.move_files(&partial)?;
            }
        }
        unless_absent(fs::remove_file(&marker)).map_err(Error::on_disk("remove", &marker))?;
        sync(self.parent())
    }

    fn move_files(&self, partial: &Path) -> Result<()> {
        self.hide()?;
        let move_all = || {
            fs::create_dir_all(&self.0)?;
            for entry in fs::read_dir(partial)?.collect::<io::Result<Vec<_>>>()? {
                fs::rename(entry.path(), self.0.join(entry.file_name()))?;
            }
            fs::remove_dir(partial)
        };
        move_all().map_err(Error::on_disk("rename", partial)).and_then(|()| sync(&self.0))
    }

    fn hide(&self) -> Result<()> {
        let marker = self.marker();
        File::create(&marker).map_err(Error::on_disk("write", &marker))?;
        sync(self.parent())
    }

    /// Whether a save that was not published got as far as its manifest, which it writes last.
    pub(super) fn is_written(&self) -> Result<bool> {
        for folder in [self.partial(), self.0.clone()] {
            match manifest::Manifest::read(&folder) {
                Err(error) if error.is_damage() => {}
                outcome => return outcome.map(|_| true),
            }
        }
        Ok(false)
    }

    /// Removes a checkpoint that was published.
    pub(super) fn remove(&self) -> Result<()> {
        self.hide().and_then(|()| self.discard())
    }

    /// Removes what a save or a removal has left half done, and no checkpoint that shows.
    pub(super) fn discard(&self) -> Result<()> {
        let discard = || {
            unless_absent(fs::remove_dir_all(self.partial()))?;
            if self.marker().try_exists()? {
                unless_absent(fs::remove_dir_all(&self.0))?;
                fs::remove_file(self.marker())?;
            }
            Ok(())
        };
        discard().map_err(Error::on_disk("remove", &self.0))
    }
}
