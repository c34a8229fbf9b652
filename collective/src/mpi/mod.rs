//! The backend for ranks that an MPI launcher started, on one host or on several.
//!
//! Start at `backend`. It calls MPI through a `session`, whose `binding` is `loaded` at run time or
//! `linked` at build time.

mod backend;
mod binding;
#[cfg(feature = "mpi")]
mod linked;
mod loaded;
mod opening;
mod search;
mod session;
mod transfer;
mod watchdog;

pub use backend::{Host, MpiBackend};
pub use binding::MpiFamily;
pub use session::{Mpi, MpiLibrary};
