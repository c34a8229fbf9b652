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
mod patience;
mod pulse;
mod schedule;
mod shm;
mod signature;
mod turn;

pub use self::mpi::{Family, Mpi, MpiBackend, MpiLibrary};
pub use backend::Backend;
pub use buffer::Buffer;
pub use communicator::{Communicator, Pending};
pub use error::{CollectiveError, Result};
pub use nccl::{Nccl, NcclLibrary, NcclSeat, UniqueId, WithNccl};
pub use patience::{Deadline, Patience, Vigil};
pub use pulse::{pulse, receive, with_pulse};
pub use schedule::{chunks, clip, slice_of};
pub use shm::{Mailbox, SegmentAddress, SharedMemory};
pub use signature::{Fold, Signature};
pub use turn::Turn;
