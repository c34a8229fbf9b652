//! A shard on a socket.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use subtle::ConstantTimeEq;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Status};

use crate::proto::parameter_server_server::ParameterServerServer;
use crate::{Shard, limits};

/// HTTP/2's default of 16 KiB frames doubles the cost of a big call.
pub(crate) const FRAME_BYTES: u32 = 1 << 20;
pub(crate) const WINDOW_BYTES: u32 = 16 << 20;
/// How long calls in flight may take to end once the server is told to stop.
const DRAIN: Duration = Duration::from_secs(5);

/// A running gRPC server.
pub struct Server {
    address: SocketAddr,
    shard: Arc<Shard>,
    serving: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Server {
    /// Serves `shard` on `listener`, to callers that show `token`.
    pub fn start(
        shard: Arc<Shard>,
        listener: TcpListener,
        token: &str,
        runtime: &Handle,
    ) -> io::Result<Self> {
        let _context = runtime.enter();
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        // Without nodelay, a small reply waits 40 ms for an acknowledgement.
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let service = ParameterServerServer::from_arc(shard.clone())
            .max_decoding_message_size(limits::MESSAGE_BYTES);
        let expected = format!("Bearer {token}");
        let service = InterceptedService::new(service, move |call| check_token(call, &expected));
        let closing = shard.clone();
        let serving = tonic::transport::Server::builder()
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .serve_with_incoming_shutdown(service, incoming, async move { closing.closed().await });
        Ok(Self { address, shard, serving: runtime.spawn(serving) })
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Wakes parked calls, lets the others finish, and closes the socket.
    pub async fn stop(mut self) -> io::Result<()> {
        self.shard.close();
        match tokio::time::timeout(DRAIN, &mut self.serving).await {
            Ok(served) => served?.map_err(io::Error::other),
            Err(_) => {
                self.serving.abort();
                Err(io::Error::other(format!("clients were still connected after {DRAIN:?}")))
            }
        }
    }
}

fn check_token(call: Request<()>, expected: &str) -> Result<Request<()>, Status> {
    let shown = call.metadata().get("authorization").map_or(&[][..], |value| value.as_bytes());
    if shown.ct_eq(expected.as_bytes()).into() {
        return Ok(call);
    }
    Err(Status::unauthenticated(
        "the token is wrong or missing; send `authorization: Bearer TOKEN`",
    ))
}
