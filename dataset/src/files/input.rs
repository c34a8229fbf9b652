//! One file or pipe that the user's paths stand for.

use std::ffi::OsString;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::columns::{Columns, Purpose};
use crate::error::{DataError, Problem};
use crate::formats::Rows;
use crate::header::Header;

const HIVE_NULL: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Input {
    /// JSON has no form for a `Path` that is not UTF-8.
    path: OsString,
    pub(crate) bytes: u64,
    /// Whether it must be copied, because only one process can read it, and only once.
    pub(crate) is_pipe: bool,
    pub(crate) partitions: Vec<Partition>,
    /// Where that copy is.
    #[serde(skip)]
    pub(crate) copy: Option<PathBuf>,
}

/// A folder's name such as `country=de`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Partition {
    pub(crate) name: String,
    pub(crate) value: String,
    /// Whether it is below the folder that the user has named.
    pub(crate) is_below: bool,
}

impl Input {
    /// The last `depth` folders of `path` were found and not named. This does not open the file,
    /// because opening a pipe can block for ever.
    pub(super) fn new(path: &Path, depth: usize) -> Result<Input, DataError> {
        let mut input = Input {
            path: path.into(),
            bytes: 0,
            is_pipe: true,
            partitions: Vec::new(),
            copy: None,
        };
        if input.is_stdin() {
            return Ok(input);
        }
        let found = path.metadata().map_err(|why| Problem::Io(why).in_file(path))?;
        if !found.is_file() && !found.file_type().is_fifo() {
            return Err(Problem::NotAFile.in_file(path));
        }
        let is_descriptor = path.starts_with("/dev/fd") || path.starts_with("/proc/self");
        input.is_pipe = !found.is_file() || is_descriptor;
        input.bytes = found.len();
        for (level, folder) in path.parent().unwrap_or(path).iter().rev().enumerate() {
            if let Some((name, value)) = folder.to_str().and_then(|folder| folder.split_once('='))
                && !name.is_empty()
            {
                let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
                let value = if value == HIVE_NULL { String::new() } else { decode(value) };
                input.partitions.push(Partition {
                    name: decode(name),
                    value,
                    is_below: level < depth,
                });
            }
        }
        input.partitions.reverse();
        Ok(input)
    }

    /// The file at `location`, which messages call `name`.
    pub(crate) fn named(name: &str, location: PathBuf, bytes: u64) -> Input {
        Input {
            path: name.into(),
            bytes,
            is_pipe: false,
            partitions: Vec::new(),
            copy: Some(location),
        }
    }

    pub(crate) fn is_stdin(&self) -> bool {
        self.path == "-" || self.path == "/dev/stdin"
    }

    /// For messages.
    pub(crate) fn path(&self) -> &Path {
        if self.is_stdin() { Path::new("standard input") } else { Path::new(&self.path) }
    }

    fn location(&self) -> &Path {
        self.copy.as_deref().unwrap_or(self.path())
    }

    /// The value of the innermost folder with this name.
    pub(crate) fn partition(&self, name: &str) -> Option<&Partition> {
        self.partitions.iter().rfind(|partition| partition.name == name)
    }

    pub(crate) fn open(
        &self,
        columns: &Columns,
        purpose: Purpose,
    ) -> Result<(Header, Rows<'_>), DataError> {
        let partitions: Vec<&str> = self.partitions.iter().map(|it| it.name.as_str()).collect();
        Header::read(self.path(), self.location(), &partitions, columns, purpose)
    }

    /// The same for all paths to one file.
    pub(crate) fn identity(&self) -> Option<[u64; 2]> {
        let found = self.location().metadata().ok().filter(|_| !self.is_pipe)?;
        Some([found.dev(), found.ino()])
    }

    /// Does `work`, and fails if the file has changed meanwhile. That explains whatever else went wrong.
    pub(crate) fn while_unchanged<T, E: From<DataError>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let version = || match self.location().metadata() {
            Ok(found) => Ok((found.len(), found.modified().ok())),
            Err(why) => Err(Problem::Io(why).in_file(self.path())),
        };
        let before = version()?;
        let changed = || Err(Problem::Changed.in_file(self.path()).into());
        if before.0 != self.bytes {
            return changed();
        }
        let result = work();
        if version()? == before { result } else { changed() }
    }
}
