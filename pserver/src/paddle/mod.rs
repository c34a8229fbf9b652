//! PaddlePaddle Fluid's `sendrecv.SendRecvService`, both ends. All of Paddle's quirks are in here.
//!
//! `service` answers each call. In sync mode `phases` says when, and `parameter` holds the values.
//! [`Connection`] makes the same calls, and [`saved`] reads and writes Paddle's files.

mod config;
mod connection;
mod gradient;
mod lookup_table;
mod message;
mod names;
mod optimizer;
mod parameter;
mod phases;
pub mod saved;
mod server;
mod service;
mod slab;
mod table_path;

pub use config::Config;
pub use connection::Connection;
pub use message::variable_of;
pub use server::Server;

const SERVICE: &str = "sendrecv.SendRecvService";
/// Protobuf's own limit. Paddle sends each variable whole.
const MESSAGE_BYTES: usize = i32::MAX as usize;
