//! The clock by which a silent peer is found.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::variables::{Environment, HEARTBEAT};

/// A peer is frozen once it has missed this many. Heartbeats are counted, not seconds, so a job
/// that is suspended as a whole resumes unharmed.
pub(super) const MISSED_HEARTBEATS: u32 = 10;

/// The time between two heartbeats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Heartbeat(pub Duration);

impl Heartbeat {
    pub(super) const DEFAULT: Self = Self(Duration::from_secs(1));

    pub(crate) fn from_environment() -> Result<Self> {
        let seconds = Environment::REAL.read_within(HEARTBEAT, 0.1..=60.0)?;
        Ok(seconds.map_or(Self::DEFAULT, |seconds| Self(Duration::from_secs_f64(seconds))))
    }

    /// How long a peer may be silent.
    pub(crate) fn longest_silence(self) -> Duration {
        self.0 * MISSED_HEARTBEATS
    }

    /// The longest sleep of a thread that sends heartbeats.
    pub(super) fn poll_interval(self) -> Duration {
        self.0.min(Self::DEFAULT.0) / 4
    }

    pub(super) fn describe_silence(self, who: &str) -> String {
        let seconds = self.longest_silence().as_secs_f32();
        format!("{who} has been silent for {seconds} s; it is frozen, or cut off from the network")
    }
}
