//! Collectives among the ranks of a job. Internal to rowferry: no compatibility promise.
//!
//! [`Communicator`] puts calls in one order and runs them, blocking or in the background. Each
//! call gets the typed [`Collectives`] for one operation. A [`Backend`] moves the bytes, after the
//! ranks have compared their [`Signature`]s.

mod backend;
mod buffer;
mod communicator;
mod error;
mod mpi;
mod nccl;
mod ops;
mod schedule;
mod shm;
mod signal_check;
mod signature;
mod wait;
mod with_nccl;

pub use self::mpi::{Host, Mpi, MpiBackend, MpiFamily, MpiLibrary};
pub use backend::Backend;
pub use buffer::Buffer;
pub use communicator::{Communicator, Pending};
pub use error::{CollectiveError, Result};
pub use nccl::{Nccl, NcclConfig, NcclLibrary, UniqueId};
pub use ops::{Collectives, Tally};
pub use schedule::{chunks, clip, slice_of};
pub use shm::{Mailbox, SharedMemory};
pub use signal_check::{check_signals, receive, with_signal_check};
pub use signature::{Fold, Signature};
pub use wait::{Cancellation, Deadline, WaitPolicy};
pub use with_nccl::WithNccl;
