//! One client's connection: HTTP/1.1, and a deadline for each of its phases.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rowferry_pserver::transport::Connection;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::body::STALL;
use crate::routes::Routes;

/// Longer than proxies keep their connections, so that they are the ones to close them.
const LONGEST_IDLE: Duration = Duration::from_secs(650);
/// Closing a socket with unread bytes resets it, and the client would lose its answer.
const LINGER: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Phase {
    Idle(Instant),
    /// A request's head has begun to arrive.
    Head(Instant),
    /// This has deadlines of its own.
    Answering,
}

/// A stream that notes when a request begins.
struct Watched<S> {
    stream: S,
    phase: Arc<Mutex<Phase>>,
}

/// Returns when the client is done, or soon after `closing` has changed.
pub(crate) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    connection: Arc<Connection>,
    routes: Arc<Routes>,
    mut closing: watch::Receiver<()>,
) {
    let phase = Arc::new(Mutex::new(Phase::Idle(Instant::now())));
    let service = service_fn(|request| {
        *phase.lock() = Phase::Answering;
        Box::pin(async {
            let reply = routes.answer(request, &connection).await;
            *phase.lock() = Phase::Idle(Instant::now());
            Ok::<_, Infallible>(reply)
        })
    });
    let io = TokioIo::new(Watched { stream, phase: phase.clone() });
    let mut http = http1::Builder::new().half_close(true).serve_connection(io, service);
    let has_stalled = loop {
        tokio::select! {
            _ = std::future::poll_fn(|context| http.poll_without_shutdown(context)) => break false,
            Ok(()) = closing.changed() => Pin::new(&mut http).graceful_shutdown(),
            () = sleep(CHECK_INTERVAL) => match *phase.lock() {
                Phase::Idle(since) if since.elapsed() > LONGEST_IDLE => break false,
                Phase::Head(since) if since.elapsed() > STALL => break true,
                _ => {}
            },
        }
    };
    let mut stream = http.into_parts().io.into_inner().stream;
    let close = async {
        if has_stalled {
            stream.write_all(stalled_head().as_bytes()).await?;
        }
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER, close).await;
}

/// hyper has no request to answer yet.
fn stalled_head() -> String {
    let body = format!("{{\"error\":\"the request's head did not end within {STALL:?}\"}}\n");
    format!(
        "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        let mut phase = self.phase.lock();
        // Some clients send a line break after a body.
        if matches!(*phase, Phase::Idle(_))
            && !buffer.filled()[before..].trim_ascii_start().is_empty()
        {
            *phase = Phase::Head(Instant::now());
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
