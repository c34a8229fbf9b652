//! A file with no name, which goes away with the last process that has it open, however that ends.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate, statfs};
use serde::{Deserialize, Serialize};

use crate::error::{DataError, Problem};

/// tmpfs and ramfs, as `statfs` knows them.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];
/// Writing into space that was reserved in such steps takes a third less time.
const RESERVED_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct ScratchFile {
    file: File,
    folder: PathBuf,
}

/// How another process of the host finds the file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Address {
    process: u32,
    descriptor: i32,
    identity: [u64; 2],
}

impl ScratchFile {
    /// In `folder`, or else in the first of the usual ones that is on a disk and can be written to.
    pub(crate) fn create(folder: Option<&Path>) -> Result<ScratchFile, DataError> {
        let create = |folder: &Path| match tempfile::tempfile_in(folder) {
            Ok(file) => Ok(ScratchFile { file, folder: folder.to_owned() }),
            Err(why) => Err(Problem::Scratch(why).in_file(folder)),
        };
        if let Some(folder) = folder {
            std::fs::create_dir_all(folder).map_err(|why| Problem::Scratch(why).in_file(folder))?;
            return create(folder);
        }
        let temporary = std::env::temp_dir();
        let is_on_disk = |folder: &&Path| {
            statfs(*folder).is_ok_and(|it| !IN_MEMORY.contains(&(it.f_type as u32)))
        };
        let mut on_disk =
            [&*temporary, Path::new("/var/tmp"), Path::new(".")].into_iter().filter(is_on_disk);
        on_disk.find_map(|folder| create(folder).ok()).map_or_else(|| create(&temporary), Ok)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    fn failed(&self, why: io::Error) -> DataError {
        Problem::Scratch(why).in_file(&self.folder)
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), DataError> {
        if offset > 0 && offset.is_multiple_of(RESERVED_BYTES) && !bytes.is_empty() {
            // If this fails, the write does too, or does without it.
            let _ = fallocate(&self.file, FallocateFlags::KEEP_SIZE, offset, RESERVED_BYTES);
        }
        self.file.write_all_at(bytes, offset).map_err(|why| self.failed(why))
    }

    pub(crate) fn read_at(&self, bytes: &mut [u8], offset: u64) -> Result<(), DataError> {
        self.file.read_exact_at(bytes, offset).map_err(|why| self.failed(why))
    }

    /// Has the disk start on bytes that will be read soon.
    pub(super) fn expect_read(&self, offset: u64, length: u64) {
        // It is only a hint.
        let _ = fadvise(&self.file, offset, length.try_into().ok(), Advice::WillNeed);
    }

    /// A path by which this process can open it again.
    pub(crate) fn own_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    pub(crate) fn address(&self) -> Result<Address, DataError> {
        let found = self.file.metadata().map_err(|why| self.failed(why))?;
        let identity = [found.dev(), found.ino()];
        Ok(Address { process: std::process::id(), descriptor: self.file.as_raw_fd(), identity })
    }

    /// Opens the file of another worker of this host, which keeps its files where this one is.
    pub(crate) fn open_beside(&self, address: Address) -> Result<ScratchFile, DataError> {
        let Address { process, descriptor, identity } = address;
        let process =
            if process == std::process::id() { "self".to_owned() } else { process.to_string() };
        let path = PathBuf::from(format!("/proc/{process}/fd/{descriptor}"));
        let file = path.metadata().and_then(|found| match [found.dev(), found.ino()] == identity {
            true => File::open(&path),
            false => Err(io::ErrorKind::NotFound.into()),
        });
        Ok(ScratchFile { file: file.map_err(|why| self.failed(why))?, folder: self.folder.clone() })
    }
}
