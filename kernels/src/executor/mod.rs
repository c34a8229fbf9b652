//! A process's compute threads, which its model, its shard and its kernels all share.
//!
//! `threads` starts them and hands them work. `passes` cuts kernels into tasks for them.

mod passes;
#[allow(unsafe_code)]
mod threads;

pub use passes::block_rows;
pub use threads::Executor;
