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
//!
//! To read the code, follow that step: `job` joins, `table` declares, `rows` fetches and merges, and
//! `step` sends. [`framework`] offers the same parts to a framework that has a step of its own.

mod checkpoint;
mod cuda;
pub mod framework;
mod job;
mod optimizer;
pub mod paddle;
mod reader;
mod rows;
mod step;
mod table;
mod wire;

pub use checkpoint::{
    Checkpoint, Checkpoints, CheckpointsBuilder, FrozenTable, Increments, Saved, SavedTable,
    SpillCap, Stash,
};
pub use cuda::{CudaRows, CudaSum, CudaTensor, Gpu};
pub use job::{Group, Job, JobBuilder, Pending};
pub use optimizer::Optimizer;
pub use reader::Reader;
pub use rowferry_cluster::{Collective, Error, ErrorKind, Plan, Result, Servers};
pub use rowferry_collective::Buffer;
pub use rowferry_kernels::Pooling;
pub use rowferry_tensor::{
    DType, Element, LoDTensor, Number, Place, ReduceOp, SelectedRows, Tensor, TensorError,
    Variable, bf16, f16,
};
pub use rows::{Bags, Prefetch, PreparedIds, Rows};
pub use step::{Dense, HeldStep, Step};
pub use table::{
    DiskUsage, Initializer, Match, Metric, Norms, Page, Table, TableBuilder, TableState,
    TableSummary, WhenFull,
};

/// For the `rowferry` command and the Python package. No compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::checkpoint::inspect;
    pub use crate::job::join;
    pub use crate::table::declare_table;
}

/// The manual's Rust is tested with this crate's own examples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../docs/rust.md")]
    mod rust {}
    #[doc = include_str!("../../docs/checkpoints.md")]
    mod checkpoints {}
}
