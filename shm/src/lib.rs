//! Memory that the processes of a host share. Internal to rowferry: no compatibility promise.
//!
//! A [`Segment`] is the memory itself. [`Rings`] carry a stream of bytes between each two processes.

#![allow(missing_docs)]

mod ring;
mod segment;

pub use ring::{Inbox, InboxAddress, Rings};
pub use segment::{Segment, SegmentAddress, SegmentFile};
