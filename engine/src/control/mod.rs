//! The job's control plane: who is in it, who has left, and what ended it.
//!
//! Every process is a [`Member`] with one TCP connection to the [`Hub`], which lives in the
//! launcher or else in rank 0. The connection carries the bootstrap, heartbeats, long waits and the
//! first cause of a failure, on threads that do nothing else.

mod alarm;
mod deadlock;
mod hub;
mod member;
mod message;
mod roster;
mod waits;

use std::time::Duration;

pub(crate) use alarm::Alarm;
pub use hub::Hub;
pub(crate) use member::Member;
pub use message::Cause;
pub(crate) use message::Progress;
pub use roster::Seating;
pub(crate) use waits::Waits;

/// The time between two heartbeats.
const BEAT: Duration = Duration::from_secs(1);
/// A peer is frozen once it has missed this many. Beats are counted, not seconds, so a job that
/// is suspended as a whole resumes unharmed.
const MISSED_BEATS: u32 = 10;
