//! Lets a thread check for signals while it waits, as Python must to notice Ctrl-C.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(50);

struct SignalCheck {
    check: Box<dyn Fn()>,
    last: Instant,
}

thread_local!(static SIGNAL_CHECK: Cell<Option<SignalCheck>> = const { Cell::new(None) });

/// Runs `work`, whose long waits on this thread call `check`. To end a wait, `check` ends the job.
pub fn with_signal_check<T>(check: impl Fn() + 'static, work: impl FnOnce() -> T) -> T {
    SIGNAL_CHECK.set(Some(SignalCheck { check: Box::new(check), last: Instant::now() }));
    let outcome = work();
    SIGNAL_CHECK.set(None);
    outcome
}

/// Every wait calls this at least every few tens of milliseconds.
pub fn check_signals() {
    if let Some(mut installed) = SIGNAL_CHECK.take() {
        if installed.last.elapsed() >= INTERVAL {
            (installed.check)();
            installed.last = Instant::now();
        }
        SIGNAL_CHECK.set(Some(installed));
    }
}

/// Like `recv_timeout`, with signal checks.
pub fn receive<T>(receiver: &Receiver<T>, timeout: Duration) -> Result<T, RecvTimeoutError> {
    let start = Instant::now();
    loop {
        match receiver.recv_timeout(INTERVAL.min(timeout.saturating_sub(start.elapsed()))) {
            Err(RecvTimeoutError::Timeout) if start.elapsed() < timeout => check_signals(),
            outcome => return outcome,
        }
    }
}
