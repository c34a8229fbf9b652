//! Lets a thread do something now and then while it waits, as Python must to notice Ctrl-C.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(50);

struct SignalCheck {
    check: Box<dyn Fn()>,
    last: Instant,
}

thread_local!(static CURRENT: Cell<Option<SignalCheck>> = const { Cell::new(None) });

/// Runs `work`, whose long waits on this thread call `check`. To end a wait, `check` ends the job.
pub fn with_signal_check<T>(check: impl Fn() + 'static, work: impl FnOnce() -> T) -> T {
    CURRENT.set(Some(SignalCheck { check: Box::new(check), last: Instant::now() }));
    let outcome = work();
    CURRENT.set(None);
    outcome
}

/// Every wait calls this at least every few tens of milliseconds.
pub fn check_signals() {
    if let Some(mut current) = CURRENT.take() {
        if current.last.elapsed() >= INTERVAL {
            (current.check)();
            current.last = Instant::now();
        }
        CURRENT.set(Some(current));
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
