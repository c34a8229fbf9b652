//! Why a call failed.

use std::error::Error;

use rowferry_serialization::DecodeError;
use tonic::{Code, Status};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ClientError {
    code: Code,
    message: String,
    /// A replica lacks earlier parts of a send, so all of it must be sent again.
    pub(crate) lacks_parts: bool,
}

impl ClientError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), lacks_parts: false }
    }

    /// Whether the request itself was refused, as opposed to lost or left waiting.
    pub fn is_refusal(&self) -> bool {
        use Code::{AlreadyExists, InvalidArgument, NotFound, OutOfRange};
        matches!(self.code, InvalidArgument | NotFound | AlreadyExists | OutOfRange)
    }

    /// Whether a table had no room for new rows.
    pub fn is_full(&self) -> bool {
        self.code == Code::ResourceExhausted
    }

    /// Whether a checkpoint's files could not be written or read, or are not whole.
    pub fn is_storage(&self) -> bool {
        self.is_damage() || self.code == Code::PermissionDenied
    }

    /// Whether a checkpoint's file is not as it was saved.
    pub fn is_damage(&self) -> bool {
        self.code == Code::DataLoss
    }

    pub(crate) fn is_unreachable(&self) -> bool {
        matches!(self.code, Code::Unavailable | Code::Aborted)
    }

    /// Whether the call waited for longer than the job's timeout.
    pub fn is_timeout(&self) -> bool {
        self.code == Code::DeadlineExceeded
    }
}

/// For a process that has made the call in another's place.
impl From<ClientError> for Status {
    fn from(error: ClientError) -> Self {
        Self::new(error.code, error.message)
    }
}

impl From<DecodeError> for ClientError {
    fn from(error: DecodeError) -> Self {
        Self::new(Code::Internal, error.to_string())
    }
}

/// tonic's own errors say only "transport error".
pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
