//! Lets one process at a time write to a file, also on file systems that have no locks.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

/// Far longer than any write takes.
const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(2);

/// Runs `work` while no other process does so for `file`, which is at `path`.
pub(crate) fn exclusively(
    file: &File,
    path: &Path,
    work: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return work().and(file.unlock()),
            Err(TryLockError::Error(_)) => return with_lock_file(path, work),
            Err(TryLockError::WouldBlock) if start.elapsed() > TIMEOUT => return Err(held()),
            Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
        }
    }
}

fn held() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "another process holds it")
}

/// The lock is a file beside `path`, which only one process can create. One that stays the same
/// for long is that of a process that was killed.
fn with_lock_file(path: &Path, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let lock = path.with_added_extension("lock");
    let start = Instant::now();
    let mut holder = None;
    let mut held_since = start;
    while let Err(error) = File::create_new(&lock) {
        if error.kind() != ErrorKind::AlreadyExists {
            return Err(error);
        }
        let found = identity(&lock);
        if found != holder {
            holder = found;
            held_since = Instant::now();
        } else if holder.is_some() && held_since.elapsed() > TIMEOUT {
            // Another process that waits may have been quicker.
            let _ = fs::remove_file(&lock);
        }
        if start.elapsed() > 3 * TIMEOUT {
            return Err(held());
        }
        std::thread::sleep(PAUSE);
    }
    let outcome = work();
    let _ = fs::remove_file(&lock);
    outcome
}

/// Tells one lock file from the next. A file that holds anything is none, and is never removed.
fn identity(lock: &Path) -> Option<(u64, SystemTime)> {
    let metadata = fs::metadata(lock).ok().filter(|metadata| metadata.len() == 0)?;
    Some((metadata.ino(), metadata.modified().ok()?))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    #[test]
    fn a_lock_file_admits_one_at_a_time_and_does_not_outlast_a_killed_holder() {
        let folder = tempfile::tempdir().unwrap();
        let is_inside = AtomicBool::new(false);
        let path = folder.path().join("trace");
        let lock = folder.path().join("trace.lock");
        let work = || {
            assert!(!is_inside.swap(true, SeqCst));
            std::thread::sleep(PAUSE);
            is_inside.store(false, SeqCst);
            Ok(())
        };
        std::thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| with_lock_file(&path, work).unwrap());
            }
        });
        File::create_new(&lock).unwrap();
        with_lock_file(&path, work).unwrap();
        assert!(!lock.exists());
    }
}
