//! gRPC without its messages: sockets, HTTP/2 settings, and bodies. Another service can use it too.

mod connections;
mod error;
mod http2;
mod in_flight;
pub mod unary;

pub use connections::{Acceptor, Connection, Socket};
pub use error::{ClientError, root_cause};
pub(crate) use http2::CONNECT_TIMEOUT;
pub use http2::{DRAIN, endpoint, http2_server};
pub(crate) use in_flight::{CallQuota, InFlight};
