//! Why training, scoring or exporting has stopped.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use rowferry_dataset::DataError;

/// Each message ends with the way out.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start a thread: {0}")]
    NoThread(std::io::Error),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    Job(#[from] rowferry::Error),
    #[error("training diverged: the model's scores are not finite; lower --row-lr or --dense-lr")]
    Diverged,
    #[error(
        "each worker would need about {:.1} GB for the model and its batch, and it may use {:.1} GB here; \
         lower --hidden, --dim or --batch",
        .needed / 1e9, .usable / 1e9
    )]
    TooLarge { needed: f64, usable: f64 },
    #[error("cannot resume {}: {why}; go back to that, or start a new run with another --out", .checkpoint.display())]
    CannotResume { checkpoint: PathBuf, why: String },
    #[error("{} holds no model: {why}; give the folder that `rowferry train --out` has written", .folder.display())]
    NoModel { folder: PathBuf, why: String },
    #[error("cannot write {}: {why}", .path.display())]
    CannotWrite { path: PathBuf, why: String },
    #[error("{0}")]
    Refused(String),
    #[error("cannot print the scores: {0}")]
    Output(std::io::Error),
    /// All ranks end with this together, and the job is still sound.
    /// `step` has been saved. There is none while the data is being read.
    #[error("stopped by signal {signal}")]
    Stopped { step: Option<u64>, signal: i32 },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn writing<E: Display>(path: &Path) -> impl Fn(E) -> Error {
        move |why| Error::CannotWrite { path: path.to_owned(), why: why.to_string() }
    }
}
