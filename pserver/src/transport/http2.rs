//! HTTP/2 settings that suit big messages, for both ends.

use std::time::Duration;

use tonic::Code;
use tonic::transport::Endpoint;

use super::error::ClientError;

/// HTTP/2's default of 16 KiB frames doubles the cost of a big call.
const FRAME_BYTES: u32 = 1 << 20;
const WINDOW_BYTES: u32 = 16 << 20;
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long calls in flight may take to end once the server is told to stop.
pub const DRAIN: Duration = Duration::from_secs(5);

/// A server with no services yet.
pub fn http2_server() -> tonic::transport::Server {
    tonic::transport::Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
}

/// The server at `HOST:PORT`, not yet connected.
pub fn endpoint(scheme: &str, address: &str) -> Result<Endpoint, ClientError> {
    let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).ok();
    let Some(endpoint) = endpoint.filter(|it| it.uri().port().is_some() && !address.contains('/'))
    else {
        let why = format!("{address:?} is not an address; write HOST:PORT");
        return Err(ClientError::new(Code::InvalidArgument, why));
    };
    Ok(endpoint
        .connect_timeout(CONNECT_TIMEOUT)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES))
}
