//! Runs a future on the I/O thread although it borrows from the caller.

#![allow(unsafe_code)]

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::pending::PendingCall;
use crate::transport::ClientError;

type Work<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send + 'a)>;

/// Takes the work away from its task.
struct Loan(Arc<Mutex<Option<Work<'static>>>>, JoinHandle<()>);

impl Drop for Loan {
    fn drop(&mut self) {
        *self.0.lock() = None;
        self.1.abort();
    }
}

/// Runs `work` on `runtime` until `wait` returns, whether or not it has ended by then.
pub fn run_scoped<T: Send, R>(
    runtime: &Handle,
    work: impl Future<Output = Result<T, ClientError>> + Send,
    wait: impl FnOnce(&PendingCall<T>) -> R,
) -> R {
    let (sender, pending) = PendingCall::channel("a collective");
    let work: Work<'_> = pin!(async { sender.send(work.await) });
    // SAFETY: the task uses the work only under the lock, and `_loan` takes it away under that
    // lock before this function returns or unwinds.
    let work = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
    let lent = Arc::new(Mutex::new(Some(work)));
    let borrowed = lent.clone();
    let task = runtime.spawn(poll_fn(move |context| match &mut *borrowed.lock() {
        Some(work) => work.as_mut().poll(context),
        None => Poll::Ready(()),
    }));
    let _loan = Loan(lent, task);
    wait(&pending)
}
