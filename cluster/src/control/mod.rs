//! The job's control plane: who is in it, who has left, and what ended it.
//!
//! Every process is a [`Participant`] with one TCP connection to the [`Coordinator`], which lives in
//! the launcher or else in rank 0. The connection carries the bootstrap, heartbeats, long waits and
//! the first cause of a failure, on threads that do nothing else. `membership` and `deadlock` make
//! the coordinator's decisions, without I/O.

mod coordinator;
mod deadlock;
mod failure;
mod heartbeat;
mod membership;
mod message;
mod participant;
mod waits;

pub(crate) use coordinator::Coordinator;
pub use deadlock::Progress;
pub(crate) use heartbeat::Heartbeat;
pub use membership::JobSize;
pub(crate) use message::{Cause, ToCoordinator};
pub(crate) use participant::{Login, Participant};
pub use waits::Waits;
