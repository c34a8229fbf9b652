//! Whether a job is alive, as far as a shard can tell. Time is an argument.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::proto::Caller;

/// One incarnation of a job. It is live while it keeps calling, and may come back after a silence.
pub(crate) struct Lease {
    pub caller: Caller,
    pub name: String,
    ttl: Duration,
    last_heard: Mutex<Instant>,
    end_reason: OnceLock<String>,
}

impl Lease {
    pub(crate) fn new(caller: Caller, name: String, ttl: Duration, now: Instant) -> Self {
        Self { caller, name, ttl, last_heard: Mutex::new(now), end_reason: OnceLock::new() }
    }

    pub(crate) fn renew(&self, now: Instant) {
        *self.last_heard.lock() = now;
    }

    pub(crate) fn last_heard(&self) -> Instant {
        *self.last_heard.lock()
    }

    pub(crate) fn silence(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.last_heard())
    }

    pub(crate) fn is_live(&self, now: Instant) -> bool {
        self.end_reason().is_none() && self.silence(now) < self.ttl
    }

    /// Ends it for good. Its later calls are refused with the first reason.
    pub(crate) fn end(&self, why: impl Into<String>) {
        self.end_reason.get_or_init(|| why.into());
    }

    pub(crate) fn end_reason(&self) -> Option<&str> {
        self.end_reason.get().map(String::as_str)
    }
}
