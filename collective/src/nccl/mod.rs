//! Collectives on GPU memory, through NCCL. Start at `session`.
//!
//! The ranks first compare their call on the host's route, as for any collective. The data then moves
//! on a stream of ours, which events order against the caller's. `watchdog` ends what gets stuck.

mod config;
#[allow(unsafe_code)]
mod library;
mod session;
mod transfer;
mod watchdog;

pub use config::NcclConfig;
pub use library::{NcclLibrary, UniqueId};
pub use session::Nccl;
pub(crate) use transfer::Transfer;
