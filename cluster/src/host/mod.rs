//! What a process finds on its own machine: cores, GPUs, MPI and the network.

mod gpus;
mod info;
mod mpi;
pub(crate) mod network;

pub(crate) use gpus::Gpus;
pub(crate) use info::HostInfo;
pub(crate) use mpi::MpiState;
