//! The result of a call that runs in the background.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use tonic::Code;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ClientError {
    code: Code,
    message: String,
}

impl ClientError {
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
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

    /// Whether the call waited for longer than the job's timeout.
    pub fn is_timeout(&self) -> bool {
        self.code == Code::DeadlineExceeded
    }
}

/// Stands for a result that is on its way. Every call behind it has a deadline.
#[must_use = "only waiting tells whether the call succeeded"]
pub struct PendingCall<T>(Receiver<Result<T, ClientError>>, &'static str);

pub(super) struct Promise<T>(SyncSender<Result<T, ClientError>>);

pub(super) fn promise<T>(call: &'static str) -> (Promise<T>, PendingCall<T>) {
    let (sender, receiver) = mpsc::sync_channel(1);
    (Promise(sender), PendingCall(receiver, call))
}

impl<T> Promise<T> {
    pub(super) fn keep(self, result: Result<T, ClientError>) {
        // The pending call's owner may have lost interest.
        let _ = self.0.send(result);
    }
}

fn never_made() -> ClientError {
    ClientError::new(Code::Cancelled, "the call was never made: its step or its job ended first")
}

impl<T> PendingCall<T> {
    /// What is being waited for, such as `a prefetch`.
    pub fn call(&self) -> &'static str {
        self.1
    }

    /// Waits for the result.
    pub fn wait(self) -> Result<T, ClientError> {
        self.0.recv().map_err(|_| never_made())?
    }

    /// Waits for at most `timeout`. It yields the result once.
    pub fn wait_for(&self, timeout: Duration) -> Option<Result<T, ClientError>> {
        match self.0.recv_timeout(timeout) {
            Ok(result) => Some(result),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(never_made())),
        }
    }
}
