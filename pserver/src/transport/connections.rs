//! Accepting connections, and closing those that never authenticate.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpListener};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout_at;
use tonic::transport::server::{Connected, TcpIncoming};

use crate::limits;

/// How long a connection may take to make its first call with the token.
const TIME_TO_AUTHENTICATE: Duration = Duration::from_secs(10);
/// Past this many that have not, or half the open files allowed, the oldest is closed at once.
const MOST_UNTRUSTED: u64 = 4096;
/// The pause after a failed accept, which usually means that no more files can be opened.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// Connections of clients that vanished are closed some minutes after this much silence.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// What a call knows of its connection, which is among its request's extensions.
#[derive(Default)]
pub struct Connection {
    pub peer: Option<SocketAddr>,
    /// When one of its calls last looked for replies that others leave unread.
    pub(super) last_stall_check: Mutex<Option<Instant>>,
    is_trusted: AtomicBool,
    is_closed: AtomicBool,
    waker: AtomicWaker,
}

impl Connection {
    /// Lets it stay open.
    pub fn trust(&self) {
        self.is_trusted.store(true, SeqCst);
    }

    /// Ends it, with all its calls. Returns whether it was still open.
    pub(super) fn close(&self) -> bool {
        let was_open = !self.is_closed.swap(true, SeqCst);
        self.waker.wake();
        was_open
    }
}

/// A TCP stream that fails once its connection has been closed.
pub struct Socket {
    stream: TcpStream,
    connection: Arc<Connection>,
}

impl Socket {
    pub fn connection(&self) -> Arc<Connection> {
        self.connection.clone()
    }

    fn open(&mut self, context: &Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        self.connection.waker.register(context.waker());
        if self.connection.is_closed.load(SeqCst) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Connected for Socket {
    type ConnectInfo = Arc<Connection>;

    fn connect_info(&self) -> Arc<Connection> {
        self.connection()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.open(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.open(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.open(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open(context)?.poll_shutdown(context)
    }
}

/// A listener. Its deadlines are kept while something waits for the next connection.
pub struct Acceptor {
    incoming: TcpIncoming,
    /// Recent connections with their deadlines, oldest first.
    recent: VecDeque<(Instant, Weak<Connection>)>,
    next_log: Instant,
}

fn if_untrusted(connection: &Weak<Connection>) -> Option<Arc<Connection>> {
    connection.upgrade().filter(|connection| !connection.is_trusted.load(SeqCst))
}

impl Acceptor {
    /// Must be called inside the runtime.
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        limits::lengthen_backlog(&listener)?;
        listener.set_nonblocking(true)?;
        let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener)?);
        // Without nodelay, a small reply waits 40 ms for an acknowledgement.
        let incoming = incoming.with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE));
        Ok(Self { incoming, recent: VecDeque::new(), next_log: Instant::now() })
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Socket, Infallible>> {
        stream::unfold(self, async |mut this| Some((Ok(this.next().await), this)))
    }

    pub async fn next(&mut self) -> Socket {
        loop {
            self.close_untrusted(Instant::now());
            let next = self.incoming.next();
            let accepted = match self.recent.front() {
                Some(&(deadline, _)) => timeout_at(deadline.into(), next).await.unwrap_or(None),
                None => next.await,
            };
            match accepted {
                Some(Ok(stream)) => {
                    let peer = stream.peer_addr().ok();
                    let connection = Arc::new(Connection { peer, ..Connection::default() });
                    let deadline = Instant::now() + TIME_TO_AUTHENTICATE;
                    self.recent.push_back((deadline, Arc::downgrade(&connection)));
                    return Socket { stream, connection };
                }
                Some(Err(error)) => {
                    self.warn(&format!("cannot accept connections: {error}"));
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
                None => {}
            }
        }
    }

    fn close_untrusted(&mut self, now: Instant) {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = MOST_UNTRUSTED.min(files / 2) as usize;
        if self.recent.len() > most {
            self.recent.retain(|(_, connection)| if_untrusted(connection).is_some());
        }
        while let Some((deadline, connection)) = self.recent.front()
            && (*deadline <= now || self.recent.len() > most)
        {
            if let Some(untrusted) = if_untrusted(connection) {
                untrusted.close();
                let peer = untrusted.peer.map(|peer| peer.to_string()).unwrap_or_default();
                self.warn(&format!("closing connections that do not authenticate, such as {peer}"));
            }
            self.recent.pop_front();
        }
    }

    fn warn(&mut self, warning: &str) {
        if Instant::now() >= self.next_log {
            self.next_log = Instant::now() + LOG_INTERVAL;
            tracing::warn!("{warning}");
        }
    }
}

impl axum::serve::Listener for Acceptor {
    type Io = Socket;
    type Addr = ();

    async fn accept(&mut self) -> (Socket, ()) {
        (self.next().await, ())
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
