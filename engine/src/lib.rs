//! Distributed training of models with huge embedding tables.
//!
//! Every process runs the same program and joins one [`Job`]. [`Dense`] weights are copied on all
//! ranks and their gradients go by allreduce. The rows of a [`Table`] live on parameter servers,
//! and a rank fetches only those that its batch needs. A [`Step`] updates both as if one process
//! had seen every rank's examples.
//!
//! ```
//! use rowferry::{Initializer, Job, Optimizer};
//!
//! let job = Job::init()?;
//! let table = job.table("items", 2).initializer(Initializer::constant(1.0));
//! let table = table.optimizer(Optimizer::sgd(0.5)).build()?;
//!
//! let rows = table.prefetch(&[7, u64::MAX, 7])?.wait()?;
//! let mut step = job.step(1.0)?;
//! step.rows(&rows, &[1.0, 0.0, 0.0, 4.0, 1.0, 0.0])?; // one gradient per id; repeats add up
//! step.commit(0.3)?;
//!
//! assert_eq!(table.prefetch(&[7, u64::MAX])?.wait()?.expand(), [0.0, 1.0, 1.0, -1.0]);
//! job.finish()?;
//! # Ok::<(), rowferry::Error>(())
//! ```

mod administration;
mod bags;
mod bindings;
mod bootstrap;
mod builder;
mod checkpoint;
mod control;
mod core;
mod cuda;
mod dense;
mod error;
mod fallback;
mod group;
mod held;
mod job;
mod optimizer;
pub mod paddle;
mod plan;
mod reader;
mod rows;
mod selected;
mod servers;
mod step;
mod stop;
mod table;
mod wire;

pub use bags::Bags;
pub use builder::JobBuilder;
pub use checkpoint::{Checkpoints, CheckpointsBuilder, Saved};
pub use cuda::{CudaRows, CudaSum, CudaTensor, Gpu};
pub use dense::Dense;
pub use error::{Error, ErrorKind, Result};
pub use group::{Group, Pending};
pub use held::HeldStep;
pub use job::Job;
pub use optimizer::Optimizer;
pub use plan::{Collective, Plan};
pub use reader::Reader;
pub use rowferry_collective::Buffer;
pub use rowferry_kernels::Pooling;
pub use rowferry_tensor::{
    DType, Element, LoDTensor, Number, Place, ReduceOp, SelectedRows, Tensor, TensorError,
    Variable, bf16, f16,
};
pub use rows::{Prefetch, Rows};
pub use servers::Servers;
pub use step::Step;
pub use table::{Initializer, Page, Table, TableBuilder, TableSummary, WhenFull};

/// What the `rowferry` command and the Python package need from this crate. No compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::administration::{Administrator, state_when_declared};
    pub use crate::bootstrap::{Launcher, findings, rehearse, serve_shard, variables};
    pub use crate::builder::{DEFAULT_TIMEOUT, Flags};
    pub use crate::checkpoint::inspect::{InspectedTable, Inspection, inspect};
    pub use crate::control::{Cause, Hub, Seating};
    pub use crate::selected::Selected;
    pub use crate::servers::trim_token;
    pub use crate::stop::SIGNAL_ECHO;
    /// For bindings to other languages.
    pub mod bindings {
        pub use crate::bindings::*;
    }
    pub use rowferry_collective::{MpiFamily, with_signal_check};
    pub use rowferry_pserver::usable_memory;
}

/// The manual's Rust is tested with this crate's own examples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../docs/rust.md")]
    mod rust {}
    #[doc = include_str!("../../docs/checkpoints.md")]
    mod checkpoints {}
}
