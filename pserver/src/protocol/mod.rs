//! What the protocol's messages mean, to the client and the shard alike.

mod convert;
pub(crate) mod history;
pub(crate) mod precision;

pub use convert::{MemoryCap, check_optimizer};
