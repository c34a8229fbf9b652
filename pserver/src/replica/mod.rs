//! A shard on two servers. docs/replicas.md has the design.
//!
//! The `map` says which replica is a shard's primary in which epoch, and every call has that as its
//! `route`. A primary passes its job's changes on to the backup, and answers once both have them:
//! see `calls` and `pair`. `catch_up` and `receive` fill a replica that has none or old rows, and
//! `fence` keeps it from readers until then.

mod calls;
mod catch_up;
mod fence;
mod map;
mod pair;
mod receive;
mod route;
#[cfg(test)]
pub(crate) mod simulation;

pub(crate) use calls::{Replicated, answer};
pub(crate) use map::partner_of;
pub use map::{Arbiter, Event, Place, ReplicaMap};
pub(crate) use pair::Pair;
pub(crate) use route::{Duty, Fault, ROUTE, Role, Route, is_loss};
