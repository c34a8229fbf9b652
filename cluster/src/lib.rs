//! Who is in a job, and how its processes start, meet and end. Internal to rowferry: use what
//! `rowferry` re-exports.
//!
//! [`supervisor`] starts the processes, unless another [`Launcher`] has. Each then calls [`join()`],
//! which shares what it found on its `host`, derives the `plan`, and returns a connected
//! [`Worker`]. From then on, `control` carries heartbeats and the first cause of a failure.

#![allow(missing_docs)]

mod collective;
mod control;
pub mod diagnostics;
mod error;
mod host;
mod join;
mod launcher;
mod monitor;
mod plan;
mod servers;
mod settings;
mod stop_signals;
pub mod supervisor;
pub mod variables;

pub use collective::Collective;
pub use control::{JobSize, Progress, Waits};
pub use error::{Error, ErrorKind, Result};
pub use join::{Credentials, Worker, join, serve_shard, start_threads};
pub use launcher::{Launcher, Placement};
pub use monitor::Monitor;
pub use plan::{Plan, count};
pub use servers::{Servers, trim_token};
pub use settings::Settings;
pub use stop_signals::SignalWatch;
