//! Lets a thread do something now and then while it waits, as Python must to notice Ctrl-C.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(50);

struct Pulse {
    beat: Box<dyn Fn()>,
    last: Instant,
}

thread_local!(static PULSE: Cell<Option<Pulse>> = const { Cell::new(None) });

/// Runs `work`, whose long waits on this thread call `beat`. To end a wait, `beat` ends the job.
pub fn with_pulse<T>(beat: impl Fn() + 'static, work: impl FnOnce() -> T) -> T {
    PULSE.set(Some(Pulse { beat: Box::new(beat), last: Instant::now() }));
    let outcome = work();
    PULSE.set(None);
    outcome
}

/// Every wait calls this at least every few tens of milliseconds.
pub fn pulse() {
    if let Some(mut pulse) = PULSE.take() {
        if pulse.last.elapsed() >= INTERVAL {
            (pulse.beat)();
            pulse.last = Instant::now();
        }
        PULSE.set(Some(pulse));
    }
}

/// Like `recv_timeout`, with a pulse.
pub fn receive<T>(receiver: &Receiver<T>, patience: Duration) -> Result<T, RecvTimeoutError> {
    let start = Instant::now();
    loop {
        match receiver.recv_timeout(INTERVAL.min(patience.saturating_sub(start.elapsed()))) {
            Err(RecvTimeoutError::Timeout) if start.elapsed() < patience => pulse(),
            outcome => return outcome,
        }
    }
}
