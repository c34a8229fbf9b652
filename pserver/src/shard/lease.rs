//! Whether a job is alive, as far as a shard can tell. Time is an argument.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::proto::Caller;

/// One incarnation of a job. It is live while it keeps calling, and may come back after a silence.
pub(super) struct Lease {
    pub caller: Caller,
    pub name: String,
    term: Duration,
    last_heard: Mutex<Instant>,
    ending: OnceLock<String>,
}

impl Lease {
    pub(super) fn new(caller: Caller, name: String, term: Duration, now: Instant) -> Self {
        Self { caller, name, term, last_heard: Mutex::new(now), ending: OnceLock::new() }
    }

    pub(super) fn renew(&self, now: Instant) {
        *self.last_heard.lock() = now;
    }

    pub(super) fn last_heard(&self) -> Instant {
        *self.last_heard.lock()
    }

    pub(super) fn silence(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_heard())
    }

    pub(super) fn is_live(&self, now: Instant) -> bool {
        self.ending().is_none() && self.silence(now) < self.term
    }

    /// Ends it for good. Its later calls are refused with the first reason.
    pub(super) fn end(&self, why: impl Into<String>) {
        self.ending.get_or_init(|| why.into());
    }

    pub(super) fn ending(&self) -> Option<&str> {
        self.ending.get().map(String::as_str)
    }
}
