//! A shard's tables by name, and which job may change each.
//!
//! Start at `tables` and `entry`. `requests` checks calls against them, and `edits` carries out
//! those that need no round. `queries` read more than weights.

mod bags;
pub(crate) mod edits;
mod entry;
mod lease;
mod ownership;
pub(crate) mod queries;
pub(crate) mod requests;
mod restored;
mod standing;
mod tables;

pub(crate) use entry::Entry;
pub use entry::out_of_range;
pub(crate) use lease::Lease;
pub(crate) use ownership::Owner;
pub(crate) use restored::{CHANGED, DROPPED, Restored};
pub(crate) use standing::CopyStanding;
pub(crate) use tables::Catalog;
