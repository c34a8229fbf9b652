//! How calls travel, whatever their messages.
//!
//! Most of this is gRPC: sockets, HTTP/2 settings and bodies, which another service can use too.
//! `neighbours` and their `outbox` take its place within a host.

mod connections;
mod error;
mod http2;
mod in_flight;
mod neighbours;
pub(crate) mod outbox;
mod spare;
pub mod unary;

pub use connections::{Acceptor, Connection, Socket};
pub use error::{ClientError, root_cause};
pub(crate) use http2::CONNECT_TIMEOUT;
pub use http2::{DRAIN, endpoint, http2_server};
pub(crate) use in_flight::{CallQuota, InFlight};
pub use neighbours::Neighbours;
