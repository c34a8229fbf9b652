//! Rows beyond memory. The hot ones are in `frames`, and the others in a scratch file on `disk`, at
//! positions that `segments` hands out. [`SpillStore`] moves them between the two, and a [`SpillPool`]
//! shares one memory cap among several stores.

mod aio;
mod disk;
mod frames;
mod pool;
mod segments;
mod store;

pub use disk::check_spill_dir;
pub(crate) use pool::SpillPool;
pub(crate) use store::SpillStore;
pub use store::{DiskUsage, LookAhead};
