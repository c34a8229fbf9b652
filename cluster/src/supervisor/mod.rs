//! Starts a job's processes on this host, holds its coordinator, and sees that they all end together.
//!
//! [`run`] makes one `attempt` after another. `launch` has what each process is started with,
//! `processes` the operating system's side, `stop` what follows a signal, and `replicas` what
//! follows the loss of a process in a job that has those.

mod attempt;
mod launch;
mod mpirun;
mod processes;
mod relay;
mod replicas;
mod restart;
mod signals;
mod stop;
mod torch_variables;

pub use attempt::DO_NOT_RESTART;
pub use launch::{Launch, Output};
pub use mpirun::Mpirun;
pub use relay::log;
pub use restart::run;
pub use signals::ending_signals;
pub use torch_variables::exec_as_rank;
