//! Which route gradients take, and why: a pure function of what all ranks found.
//!
//! `route` chooses for data on the host, `gpus` for data on GPUs, and `summary` has the resulting [`Plan`].

mod gpus;
mod neighbours;
mod route;
mod summary;

pub(crate) use neighbours::neighbourhoods;
pub(crate) use route::Route;
pub use summary::{Plan, count};
