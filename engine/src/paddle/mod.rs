//! A trainer's side of PaddlePaddle Fluid's parameter-server protocol, and Paddle's saved files.
//!
//! It works with Paddle's own servers and with `rowferry serve --paddle`. `examples/paddle` has a
//! whole training loop.

mod client;
mod scope;

use std::path::Path;

pub use client::{Client, ClientBuilder};
use rowferry_paddle::saved;
pub use scope::Scope;

use crate::{Error, Result, Variable};

/// Reads a file that Paddle has saved for a tensor, with or without levels of offsets.
pub fn load_tensor(path: impl AsRef<Path>) -> Result<Variable> {
    let path = path.as_ref();
    saved::open(path)
        .and_then(saved::read_tensor)
        .map_err(Error::on_disk("load a tensor from", path))
}

/// Reads a file that Paddle has saved for `SelectedRows`, such as a distributed table.
pub fn load_rows(path: impl AsRef<Path>) -> Result<Variable> {
    let path = path.as_ref();
    saved::open(path).and_then(saved::read_rows).map_err(Error::on_disk("load rows from", path))
}

/// Writes a file that Paddle can load. An old one stays until the new one is whole.
pub fn save(path: impl AsRef<Path>, variable: impl Into<Variable>) -> Result<()> {
    saved::save(path.as_ref(), variable.into()).map_err(Error::on_disk("save", path.as_ref()))
}
