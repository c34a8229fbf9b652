//! A shard on a socket.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response, header};
use subtle::ConstantTimeEq;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, ServerTlsConfig};

use crate::shard::{SERVICE, answer_body};
use crate::{Shard, limits, proto, unary};

/// HTTP/2's default of 16 KiB frames doubles the cost of a big call.
pub(crate) const FRAME_BYTES: u32 = 1 << 20;
pub(crate) const WINDOW_BYTES: u32 = 16 << 20;
/// How long calls in flight may take to end once the server is told to stop.
pub(crate) const DRAIN: Duration = Duration::from_secs(5);

/// Connections of clients that vanished are closed some minutes after this much silence.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Who may call a server, and how.
#[derive(Default)]
pub struct Access {
    /// What callers must show. Without it, anyone who can connect may call.
    pub token: Option<String>,
    /// A certificate chain and its private key, both in PEM.
    pub tls: Option<(Vec<u8>, Vec<u8>)>,
}

/// A running gRPC server.
pub struct Server {
    address: SocketAddr,
    shard: Arc<Shard>,
    serving: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Server {
    /// Serves `shard` on `listener`, with the standard health and reflection services beside it.
    pub fn start(
        shard: Arc<Shard>,
        listener: TcpListener,
        access: Access,
        runtime: &Handle,
    ) -> io::Result<Self> {
        let _context = runtime.enter();
        let address = listener.local_addr()?;
        let incoming = incoming(listener)?;
        let authorization = access.token.map(|token| format!("Bearer {token}").into());
        let service = Door { shard: shard.clone(), authorization };
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let mut builder = http2_server();
        if let Some((certificate, key)) = access.tls {
            let tls = ServerTlsConfig::new()
                .identity(Identity::from_pem(certificate, key))
                .timeout(DRAIN);
            builder =
                builder.tls_config(tls).map_err(|error| io::Error::other(root_cause(&error)))?;
        }
        let (health, health_service) = tonic_health::server::health_reporter();
        let router = builder
            .add_service(service)
            .add_service(health_service)
            .add_service(reflection().build_v1().map_err(io::Error::other)?)
            .add_service(reflection().build_v1alpha().map_err(io::Error::other)?);
        let closing = shard.clone();
        let serving = runtime.spawn(async move {
            health.set_serving::<Door>().await;
            router.serve_with_incoming_shutdown(incoming, closing.closed()).await
        });
        Ok(Self { address, shard, serving })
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
                tracing::warn!("cutting off clients that are still connected after {DRAIN:?}");
                self.serving.abort();
                Ok(())
            }
        }
    }
}

/// Must be called inside the runtime.
pub(crate) fn incoming(listener: TcpListener) -> io::Result<TcpIncoming> {
    limits::lengthen_backlog(&listener)?;
    listener.set_nonblocking(true)?;
    let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?);
    // Without nodelay, a small reply waits 40 ms for an acknowledgement.
    Ok(incoming.with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE)))
}

pub(crate) fn http2_server() -> tonic::transport::Server {
    tonic::transport::Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
}

/// Lets in the calls that show the token.
#[derive(Clone)]
struct Door {
    shard: Arc<Shard>,
    authorization: Option<Arc<str>>,
}

impl Door {
    async fn answer(&self, call: Request<Body>) -> Result<Body, Status> {
        let (head, body) = call.into_parts();
        let shown = head.headers.get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
        if self.authorization.as_ref().is_some_and(|due| !bool::from(shown.ct_eq(due.as_bytes()))) {
            let refusal = Status::unauthenticated(
                "the token is wrong or missing; give the client the server's token",
            );
            self.shard.calls.record("any", Duration::ZERO, Some(&refusal));
            return Err(refusal);
        }
        answer_body(&self.shard, head.uri.path().rsplit('/').next().unwrap_or_default(), body).await
    }
}

impl NamedService for Door {
    const NAME: &str = SERVICE;
}

impl tower::Service<Request<Body>> for Door {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Request<Body>) -> Self::Future {
        let door = self.clone();
        Box::pin(async move { Ok(unary::respond(door.answer(call).await)) })
    }
}

/// tonic's own errors say only "transport error".
pub(crate) fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
