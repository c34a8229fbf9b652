//! Accepts connections, and follows the model's folder.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use rowferry_ctr::trained::{Follower, Notice, TrainedModel};
use rowferry_pserver::transport::{Acceptor, DRAIN};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::body::{MAX_BYTES_IN_FLIGHT, STALL};
use crate::connection;
use crate::metrics::Metrics;
use crate::routes::Routes;
use crate::workers::Workers;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
const WORKERS_PER_IO_THREAD: usize = 4;

pub struct Options {
    /// What clients must show. Without it, anyone who can connect may score.
    pub token: Option<String>,
    /// A certificate chain and its private key, both in PEM.
    pub tls: Option<(Vec<u8>, Vec<u8>)>,
    pub threads: usize,
}

pub struct Server {
    runtime: Runtime,
    model: Arc<RwLock<TrainedModel>>,
    routes: Arc<Routes>,
    accepting: JoinHandle<()>,
    /// Each connection has a receiver.
    closing: watch::Sender<()>,
}

impl Server {
    pub fn start(model: TrainedModel, listener: TcpListener, options: Options) -> io::Result<Self> {
        let tls = options.tls.map(|(chain, key)| tls_acceptor(&chain, &key)).transpose();
        let tls = tls.map_err(|why| {
            io::Error::other(format!("--tls-cert or --tls-key is of no use: {why}"))
        })?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(options.threads.div_ceil(WORKERS_PER_IO_THREAD))
            .thread_name("rf-io")
            .enable_all()
            .build()?;
        let model = Arc::new(RwLock::new(model));
        let metrics = Arc::new(Metrics::new().map_err(io::Error::other)?);
        let routes = Arc::new(Routes {
            token: options.token,
            workers: Workers::start(options.threads, &model, &metrics)?,
            metrics,
            fields: Mutex::default(),
            room: Arc::new(Semaphore::new(MAX_BYTES_IN_FLIGHT)),
        });
        describe(&model.read(), &routes);
        let acceptor = runtime.block_on(async { Acceptor::new(listener) })?;
        let closing = watch::Sender::new(());
        let accepting = runtime.spawn(accept(acceptor, tls, routes.clone(), closing.clone()));
        Ok(Self { runtime, model, routes, accepting, closing })
    }

    /// Takes up newer models from now on, and calls `after_load` once an old one has been freed.
    pub fn follow(&self, mut follower: Follower, after_load: fn()) -> io::Result<()> {
        let (model, routes) = (self.model.clone(), self.routes.clone());
        let give_up = |error| {
            tracing::error!("{error}; the model is incomplete, so the server ends");
            std::process::exit(1)
        };
        let mut notify = {
            let model = model.clone();
            move |notice| {
                let outcome = match notice {
                    Notice::TookUp { path, step, is_increment } => {
                        describe(&model.read(), &routes);
                        tracing::info!("serving step {step}, from {}", path.display());
                        after_load();
                        if is_increment { "increment" } else { "whole" }
                    }
                    Notice::PassedOver(why) => {
                        tracing::warn!("still serving step {}: {why}", routes.metrics.step.get());
                        "passed_over"
                    }
                };
                routes.metrics.loads.with_label_values(&[outcome]).inc();
            }
        };
        let follow = move || {
            loop {
                std::thread::sleep(FOLLOW_INTERVAL);
                follower.poll(&model, &mut notify, give_up);
            }
        };
        std::thread::Builder::new().name("rf-follow".to_owned()).spawn(follow).map(drop)
    }

    /// Takes no more connections, and answers the requests that have begun.
    pub fn stop(self) {
        self.accepting.abort();
        self.runtime.block_on(async {
            let _ = self.accepting.await;
            self.closing.send_replace(());
            if timeout(DRAIN, self.closing.closed()).await.is_err() {
                tracing::warn!("cutting off clients that are still connected after {DRAIN:?}");
            }
        });
    }
}

fn describe(model: &TrainedModel, routes: &Routes) {
    routes.metrics.step.set(model.step() as i64);
    let fields = model.config().columns.fields.iter();
    *routes.fields.lock() = fields.map(|field| field.name().to_owned()).collect();
}

#[allow(deprecated, reason = "the gRPC server uses ring too, which builds with just a C compiler")]
fn tls_acceptor(chain: &[u8], key: &[u8]) -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(key)?;
    let builder = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()));
    let config = builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(Arc::new(config).into())
}

async fn accept(
    mut acceptor: Acceptor,
    tls: Option<TlsAcceptor>,
    routes: Arc<Routes>,
    closing: watch::Sender<()>,
) {
    loop {
        let socket = acceptor.next().await;
        let peer = socket.connection();
        let (tls, routes, closing) = (tls.clone(), routes.clone(), closing.subscribe());
        tokio::spawn(async move {
            let Some(tls) = tls else {
                return connection::serve(socket, peer, routes, closing).await;
            };
            if let Ok(Ok(stream)) = timeout(STALL, tls.accept(socket)).await {
                connection::serve(stream, peer, routes, closing).await;
            }
        });
    }
}
