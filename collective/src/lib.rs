//! Collectives among the ranks of a job. Internal to rowferry: no compatibility promise.
//!
//! [`Communicator`] puts calls in one order and runs them, blocking or in the background. Each
//! call gets a [`Turn`], which has the typed collectives. A [`Backend`] moves the bytes, after the
//! ranks have compared their [`Signature`]s.

mod backend;
mod buffer;
mod communicator;
mod error;
mod mpi;
mod nccl;
mod schedule;
mod shm;
mod signal_check;
mod signature;
mod turn;
mod wait;

pub use self::mpi::{Mpi, MpiBackend, MpiFamily, MpiLibrary};
pub use backend::Backend;
pub use buffer::Buffer;
pub use communicator::{Communicator, Pending};
pub use error::{CollectiveError, Result};
pub use nccl::{Nccl, NcclLibrary, NcclSeat, UniqueId, WithNccl};
pub use schedule::{chunks, clip, slice_of};
pub use shm::{Mailbox, SegmentAddress, SharedMemory};
pub use signal_check::{check_signals, receive, with_signal_check};
pub use signature::{Fold, Signature};
pub use turn::Turn;
pub use wait::{Cancellation, Deadline, WaitPolicy};
