//! Authenticates gRPC calls, and passes them to a shard.

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response, header};
use subtle::ConstantTimeEq;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::transport::{Identity, ServerTlsConfig};

use crate::replica::{ROUTE, Route};
use crate::shard::{SERVICE, Shard, answer_body};
use crate::transport::{
    Acceptor, CallQuota, Connection, DRAIN, InFlight, http2_server, root_cause, unary,
};
use crate::{limits, proto};

const STALL_TIMEOUT: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// What the read-only token may call.
const READS: [&str; 8] =
    ["Contains", "Describe", "GetState", "Measure", "Prefetch", "Scan", "Summarize", "TopK"];

/// Who may call a server, and how.
#[derive(Default)]
pub struct Access {
    /// What callers must show. Without it, anyone who can connect may call.
    pub token: Option<String>,
    /// What callers may show instead, to read rows and change nothing.
    pub read_token: Option<String>,
    /// A certificate chain and its private key, both in PEM.
    pub tls: Option<(Vec<u8>, Vec<u8>)>,
}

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
        Self::with_stall_timeout(shard, listener, access, runtime, STALL_TIMEOUT)
    }

    /// Like `start`. A client that reads nothing of a reply for `stall` is cut off once others need the room.
    pub fn with_stall_timeout(
        shard: Arc<Shard>,
        listener: TcpListener,
        access: Access,
        runtime: &Handle,
        stall: Duration,
    ) -> io::Result<Self> {
        let _context = runtime.enter();
        let address = listener.local_addr()?;
        let incoming = Acceptor::new(listener)?.into_stream();
        let bearer = |token: String| format!("Bearer {token}").into();
        let service = GrpcService {
            shard: shard.clone(),
            writers: access.token.map(bearer),
            readers: access.read_token.map(bearer),
            in_flight: Arc::new(InFlight::new(stall)),
        };
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let mut builder = http2_server().max_concurrent_streams(limits::OPEN_CALLS);
        if let Some((certificate, key)) = access.tls {
            let identity = Identity::from_pem(certificate, key);
            let tls = ServerTlsConfig::new().identity(identity).timeout(DRAIN);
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
            health.set_serving::<GrpcService>().await;
            router.serve_with_incoming_shutdown(incoming, sweep_until_closed(&closing)).await
        });
        Ok(Self { address, shard, serving })
    }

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

async fn sweep_until_closed(shard: &Shard) {
    while tokio::time::timeout(SWEEP_INTERVAL, shard.closed()).await.is_err() {
        shard.sweep(Instant::now());
    }
}

/// Lets in the calls that show a token.
#[derive(Clone)]
struct GrpcService {
    shard: Arc<Shard>,
    /// What the header `authorization` must be.
    writers: Option<Arc<str>>,
    readers: Option<Arc<str>>,
    in_flight: Arc<InFlight>,
}

impl GrpcService {
    async fn answer(&self, call: Request<Body>) -> Result<Body, Status> {
        let (head, body) = call.into_parts();
        let method = head.uri.path().rsplit('/').next().unwrap_or_default();
        let shown = head.headers.get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
        let route = Route::of_header(head.headers.get(ROUTE));
        let is_read = READS.contains(&method) && route.as_ref().is_ok_and(|it| it.duty.is_none());
        if let Err(refusal) = self.authorize(is_read, shown) {
            self.shard.calls.record("any", Duration::ZERO, Some(&refusal));
            return Err(refusal);
        }
        let connection: Arc<Connection> = head.extensions.get().cloned().unwrap_or_default();
        connection.trust();
        let quota = CallQuota::new(self.in_flight.clone(), connection);
        answer_body(&self.shard, route?, method, body, &quota).await
    }

    fn authorize(&self, is_read: bool, shown: &[u8]) -> Result<(), Status> {
        let is_shown = |due: &Arc<str>| bool::from(shown.ct_eq(due.as_bytes()));
        if self.writers.as_ref().is_none_or(is_shown) {
            Ok(())
        } else if !self.readers.as_ref().is_some_and(is_shown) {
            let why = "the token is wrong or missing; give the client the server's token";
            Err(Status::unauthenticated(why))
        } else if is_read {
            Ok(())
        } else {
            Err(Status::permission_denied(
                "the token is read-only; to change anything, use that of the server's --token-file",
            ))
        }
    }
}

impl NamedService for GrpcService {
    const NAME: &str = SERVICE;
}

impl tower::Service<Request<Body>> for GrpcService {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Request<Body>) -> Self::Future {
        let service = self.clone();
        Box::pin(async move { Ok(unary::respond(service.answer(call).await)) })
    }
}
