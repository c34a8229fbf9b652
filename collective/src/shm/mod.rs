//! The backend for ranks on one host. Start at `backend`, which sends data through each rank's
//! `mailbox`, in the order that the `barrier` keeps.

mod allreduce;
mod backend;
mod barrier;
mod mailbox;
mod messages;

pub use backend::SharedMemory;
pub use mailbox::Mailbox;
