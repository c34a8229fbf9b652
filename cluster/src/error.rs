//! The one error type of the public API.

use std::path::Path;
use std::{fmt, io};

use rowferry_collective::CollectiveError;
use rowferry_pserver::ClientError;
use rowferry_tensor::TensorError;

/// The result of a rowferry call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, who was involved, and what to try next. Match on its [`kind`](Self::kind),
/// since the wording may change.
#[derive(Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// A checkpoint is not as it was saved, as opposed to out of reach just now.
    is_damage: bool,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting makes no sense.
    Invalid,
    /// The ranks made different calls.
    Mismatch,
    /// A loss or a gradient is NaN, infinite, or too large for its optimizer. No row has changed.
    NonFinite,
    /// A table has no room for more rows.
    Full,
    /// A peer that is alive did not arrive within the timeout.
    Timeout,
    /// The job ended for a reason outside this call, which the message gives.
    Aborted,
    /// A checkpoint cannot be written, or is not whole. The job goes on.
    Checkpoint,
    /// The network, a library or the operating system failed.
    System,
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// For rowferry's own crates.
#[doc(hidden)]
impl Error {
    /// Whether only the call has failed.
    pub fn is_recoverable(&self) -> bool {
        matches!(self.kind, ErrorKind::Invalid | ErrorKind::Checkpoint)
    }

    pub fn is_damage(&self) -> bool {
        self.is_damage
    }

    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), is_damage: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn aborted(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Aborted, message)
    }

    pub fn damage(message: String) -> Self {
        Self { is_damage: true, ..Self::new(ErrorKind::Checkpoint, message) }
    }

    pub fn non_finite(what: impl fmt::Display, value: f32) -> Self {
        let advice = "no row was changed by this step; lower the learning rate, or check the input";
        Self::new(ErrorKind::NonFinite, format!("{what} is {value:?}; {advice}"))
    }

    /// For `map_err`: says what could not be done, then why.
    pub fn cannot<E: fmt::Display>(what: impl fmt::Display) -> impl FnOnce(E) -> Self {
        move |why| Self::new(ErrorKind::System, format!("cannot {what}: {why}"))
    }

    /// Like `cannot`, for a saved file or its folder.
    pub fn on_disk(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |why| {
            Self::new(ErrorKind::Checkpoint, format!("cannot {verb} {}: {why}", path.display()))
        }
    }

    pub fn from_collective(error: CollectiveError) -> Self {
        let kind = match error {
            CollectiveError::Mismatch { .. } => ErrorKind::Mismatch,
            CollectiveError::Stalled { .. } => ErrorKind::Timeout,
            CollectiveError::Interrupted { .. } => ErrorKind::Aborted,
            CollectiveError::Invalid(_) => ErrorKind::Invalid,
            CollectiveError::Transport(_) => ErrorKind::System,
        };
        Self::new(kind, error.to_string())
    }

    pub fn from_cuda(error: rowferry_kernels::cuda::CudaError) -> Self {
        Self::new(ErrorKind::System, error.0)
    }

    pub fn from_client(error: ClientError) -> Self {
        let kind = match &error {
            error if error.is_refusal() => ErrorKind::Invalid,
            error if error.is_storage() => ErrorKind::Checkpoint,
            error if error.is_full() => ErrorKind::Full,
            error if error.is_timeout() => ErrorKind::Timeout,
            _ => ErrorKind::System,
        };
        Self { is_damage: error.is_damage(), ..Self::new(kind, error.to_string()) }
    }
}

impl From<TensorError> for Error {
    fn from(error: TensorError) -> Self {
        Self::invalid(error.to_string())
    }
}

/// Plain text, because this is what `fn main() -> Result<()>` prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
