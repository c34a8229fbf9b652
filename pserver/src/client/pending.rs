//! The result of a call that runs in the background.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use tonic::Code;

use crate::transport::ClientError;

/// Waking a thread can take longer than a short call.
const BRIEF_WAIT: Duration = Duration::from_micros(300);

/// Stands for a result that is on its way. Every call behind it has a deadline.
#[must_use = "only waiting tells whether the call succeeded"]
pub struct PendingCall<T>(Receiver<Result<T, ClientError>>, &'static str);

pub(super) struct ResultSender<T>(SyncSender<Result<T, ClientError>>);

impl<T> ResultSender<T> {
    pub(super) fn send(self, result: Result<T, ClientError>) {
        // The pending call's owner may have lost interest.
        let _ = self.0.send(result);
    }
}

fn never_made() -> ClientError {
    ClientError::new(Code::Cancelled, "the call was never made: its step or its job ended first")
}

impl<T> PendingCall<T> {
    pub(super) fn channel(call: &'static str) -> (ResultSender<T>, Self) {
        let (sender, receiver) = mpsc::sync_channel(1);
        (ResultSender(sender), Self(receiver, call))
    }

    /// What is being waited for, such as `a prefetch`.
    pub fn call(&self) -> &'static str {
        self.1
    }

    pub fn wait(self) -> Result<T, ClientError> {
        self.0.recv().map_err(|_| never_made())?
    }

    /// Like `wait_for`, but starts by only yielding the core. Use it for the first wait.
    pub fn wait_eagerly(&self, timeout: Duration) -> Option<Result<T, ClientError>> {
        let start = Instant::now();
        while start.elapsed() < BRIEF_WAIT {
            if let Ok(result) = self.0.try_recv() {
                return Some(result);
            }
            std::thread::yield_now();
        }
        self.wait_for(timeout)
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
