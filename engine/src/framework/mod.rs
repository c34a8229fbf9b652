//! The parts of a [`Step`](crate::Step), for a framework such as PyTorch, which has its own dense
//! weights and its own order of forward, backward and update.
//!
//! ```
//! use rowferry::framework::{GradientAccumulator, Layout, PrefetchQueue};
//! use rowferry::{Initializer, Job, Optimizer};
//!
//! let job = Job::init()?;
//! let table = job.table("items", 1).initializer(Initializer::constant(1.0));
//! let table = table.optimizer(Optimizer::sgd(0.5)).build()?;
//! let mut queue = PrefetchQueue::default();
//! let mut accumulator = GradientAccumulator::new(&table);
//!
//! let rows = queue.take(&[(&table, &[7, 8, 7])])?; // forward
//! accumulator.add(rows[0].ids().merge(Layout::Each, &[1.0, 4.0, 1.0], 1)?, 1.0); // backward
//! accumulator.share(1.0, 1.0);
//! queue.push(&table, &[7, 8])?;
//!
//! let mut round = job.round("sgd", 1.0)?; // the optimizer's step
//! accumulator.add_to(&mut round, 1.0)?;
//! queue.refetch(|ids| round.prefetch(ids))?;
//! round.send()?;
//!
//! let mut next = [9.0; 2];
//! queue.take(&[(&table, &[7, 8])])?[0].write(Layout::Each, &mut next, 1)?;
//! assert_eq!(next, [0.0, -1.0]);
//! job.finish()?;
//! # Ok::<(), rowferry::Error>(())
//! ```

mod accumulator;
mod job;
mod prefetch_queue;

pub use accumulator::GradientAccumulator;
pub use prefetch_queue::PrefetchQueue;

pub use crate::checkpoint::{LoadOptions, TableInCheckpoint};
pub use crate::cuda::{CudaWindow, merge_cuda, write_cuda};
pub use crate::rows::{Layout, RowGradient, RowPieces};
pub use crate::step::{HeldRound, Round};
