//! One process's lock on a folder, also on file systems whose locks are missing or local to a host.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// It ends with the process, however that ends. The lock's file names the holder. Without locks,
/// that keeps other processes of its host out, and tells the holder when one elsewhere came in.
pub struct FolderLock {
    file: File,
    path: PathBuf,
    holder: String,
    process: u32,
}

/// A name that no other process on any host has had, for as long as `process` runs.
fn name_of(process: u32) -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    let state = fields.next()?;
    let start_time = fields.nth(18)?;
    (state != "Z").then(|| format!("{process} {start_time} {boot}"))
}

fn is_running(holder: &str) -> bool {
    let process = holder.split(' ').next().and_then(|number| number.parse().ok());
    process.and_then(name_of).is_some_and(|name| name == holder)
}

impl FolderLock {
    /// Takes the lock whose file is at `path`, or returns `None` if another has it.
    pub fn take(path: &Path) -> io::Result<Option<Self>> {
        let file = File::options().create(true).truncate(false).write(true).open(path)?;
        let is_taken = match file.try_lock() {
            Ok(()) => false,
            Err(TryLockError::WouldBlock) => true,
            Err(TryLockError::Error(_)) => is_running(&String::from_utf8_lossy(&fs::read(path)?)),
        };
        if is_taken {
            return Ok(None);
        }
        let process = std::process::id();
        let holder = name_of(process).unwrap_or_default();
        file.set_len(0)?;
        file.write_all_at(holder.as_bytes(), 0).and_then(|()| file.sync_all())?;
        Ok(Some(Self { file, path: path.to_owned(), holder, process }))
    }

    /// Whether another process has taken it since. A file that cannot be read shows nothing.
    pub fn is_lost(&self) -> bool {
        fs::read(&self.path).is_ok_and(|holder| holder != self.holder.as_bytes())
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // A forked child shares the lock, so closing the file would not be enough.
        if std::process::id() == self.process {
            if !self.is_lost() {
                let _ = self.file.set_len(0);
            }
            let _ = self.file.unlock();
        }
    }
}
