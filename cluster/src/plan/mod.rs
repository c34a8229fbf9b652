//! Which route gradients take, and why: a pure function of what all ranks found.
//!
//! `route` chooses for data on the host, `gpus` for data on GPUs, and `routes` holds the result.

mod gpus;
mod route;
mod routes;

pub(crate) use route::Route;
pub use routes::{Routes, count};
