//! The typed collectives, on `host` memory and on `cuda` memory.

mod cuda;
mod host;

pub use host::{Collectives, Tally};
