//! Ends the process when an MPI call that cannot be cancelled will never return.
//!
//! Such a call holds the caller's buffer, so the caller cannot be woken with an error instead.
//! Waiting for a late peer is not such a call: that happens while the ranks agree.

use std::io::Write;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Cancellation, CollectiveError, Result};

const POLL: Duration = Duration::from_millis(100);
/// For how many polls a call may still return by itself once the job has failed.
const GRACE_POLLS: u32 = 10;

pub(super) struct Watchdog {
    timeout: Duration,
    cancellation: OnceLock<Arc<dyn Cancellation>>,
    call: Mutex<Option<(&'static str, Instant)>>,
}

impl Watchdog {
    pub(super) fn start(timeout: Duration) -> Result<Arc<Self>> {
        let watchdog =
            Arc::new(Self { timeout, cancellation: OnceLock::new(), call: Mutex::new(None) });
        let watched = Arc::downgrade(&watchdog);
        let thread = std::thread::Builder::new().name("rf-mpi-watchdog".to_owned());
        thread.spawn(move || watch(&watched)).map_err(CollectiveError::no_thread)?;
        Ok(watchdog)
    }

    pub(super) fn set_cancellation(&self, cancellation: Arc<dyn Cancellation>) {
        self.cancellation.get_or_init(|| cancellation);
    }

    pub(super) fn guard<T>(&self, what: &'static str, call: impl FnOnce() -> T) -> T {
        *self.call.lock() = Some((what, Instant::now()));
        let result = call();
        *self.call.lock() = None;
        result
    }

    fn reason_to_exit(&self) -> Option<String> {
        let (what, start) = (*self.call.lock())?;
        let cause = match self.cancellation.get().and_then(|cancellation| cancellation.failure()) {
            Some(failure) => failure,
            None if start.elapsed() > self.timeout => format!(
                "no result after {:.0?}; check that every rank runs and joins the job",
                self.timeout
            ),
            None => return None,
        };
        Some(format!("{what} cannot be cancelled, so this process ends: {cause}"))
    }
}

fn watch(watchdog: &Weak<Watchdog>) {
    let mut polls_stuck = 0;
    while let Some(reason) = watchdog.upgrade().map(|watchdog| watchdog.reason_to_exit()) {
        polls_stuck = if reason.is_some() { polls_stuck + 1 } else { 0 };
        if let Some(reason) = reason
            && polls_stuck > GRACE_POLLS
        {
            let _ = writeln!(std::io::stderr(), "error: {reason}");
            std::process::exit(1);
        }
        std::thread::sleep(POLL);
    }
}
