//! Paddle's service on a socket.

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;

use http::Request;
use rowferry_pserver::transport::{Acceptor, Connection, DRAIN, http2_server, unary};
use rowferry_serialization::sendrecv::VariableMessage;
use tokio::task::block_in_place;
use tonic::Status;
use tonic::body::Body;

use super::service::Service;
use crate::config::Config;
use crate::message::{ForPaddle, MESSAGE_BYTES, SERVICE};

/// Stands in for one of Paddle's parameter servers.
#[derive(Clone)]
pub struct Server(Arc<Service>);

impl Server {
    /// Makes the variables. Trainers may have tables saved under the canonical `checkpoint_root`.
    pub fn new(config: &Config, checkpoint_root: PathBuf) -> Result<Self, String> {
        Service::new(config, checkpoint_root).map(Arc::new).map(Self)
    }

    /// Makes [`serve`](Self::serve) return.
    pub fn close(&self) {
        self.0.close();
    }

    /// Answers calls until it is closed, or a trainer sends `TERMINATE@RECV`.
    pub fn serve(&self, listener: TcpListener) -> io::Result<()> {
        // Each call computes on the thread that has read it, while its bytes are in the cache.
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        let service = self.0.clone();
        let handler = tower::service_fn(move |call| {
            let service = service.clone();
            async move {
                let reply = answer(service, call).await;
                let reply =
                    reply.inspect_err(|refusal| tracing::warn!("refused: {:?}", refusal.message()));
                Ok::<_, Infallible>(unary::respond(reply))
            }
        });
        runtime.block_on(async {
            let incoming = Acceptor::new(listener)?.into_stream();
            let serving =
                http2_server().serve_with_incoming_shutdown(handler, incoming, self.0.closed());
            // Paddle's client keeps an idle connection open for ever.
            let drained = async {
                self.0.closed().await;
                tokio::time::sleep(DRAIN).await
            };
            tokio::select! {
                served = serving => served.map_err(io::Error::other),
                () = drained => Ok(()),
            }
        })
    }
}

async fn answer(service: Arc<Service>, call: Request<Body>) -> Result<Body, Status> {
    let (head, body) = call.into_parts();
    let connection: Arc<Connection> = head.extensions.get().cloned().unwrap_or_default();
    // The protocol has no token, so any call shows that a trainer is there.
    connection.trust();
    let Some((SERVICE, method)) = head.uri.path().trim_start_matches('/').split_once('/') else {
        let why = format!("this server has only {SERVICE}, since it runs with --paddle");
        return Err(Status::unimplemented(why));
    };
    let message: VariableMessage =
        unary::receive_up_to(body, MESSAGE_BYTES).await?.ok_or_else(unary::ends_early)?;
    let nothing = |()| VariableMessage::default();
    let reply = match method {
        "SendVariable" => service.send(message, connection.peer).await.map(nothing),
        "GetVariable" => service.get(&message, connection.peer).await,
        "GetVariableNoBarrier" => service.get_now(&message),
        "PrefetchVariable" => service.prefetch(&message),
        "CheckpointNotify" => block_in_place(|| service.checkpoint(&message)).map(nothing),
        "DistributeNotify" => Err(Status::unimplemented(
            "the learning rate cannot decay on this server; make it a constant",
        )),
        _ => Err(Status::unimplemented(format!("{method:.64} is no call of a parameter server"))),
    };
    reply.map(|reply| unary::reply_body(&ForPaddle(reply)))
}
