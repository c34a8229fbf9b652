//! PaddlePaddle Fluid's `sendrecv.SendRecvService`, both ends. All of Paddle's quirks are in here.
//!
//! Internal to rowferry. [`Server`] answers each call from the values in `parameter`. [`Connection`]
//! makes the same calls, and [`saved`] reads and writes Paddle's files.

mod config;
mod connection;
mod message;
mod names;
mod optimizer;
mod parameter;
pub mod saved;
mod server;

pub use config::Config;
pub use connection::Connection;
pub use message::variable_of;
pub use server::Server;
