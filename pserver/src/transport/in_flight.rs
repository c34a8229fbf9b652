//! A bound on the memory of requests that are half sent, and of replies that are unread.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;

use super::connections::Connection;
use super::unary::{self, Incoming, RETRY_AFTER};
use crate::limits;

/// A message of this size costs less than the call that it is part of.
const FREE_BYTES: usize = 1 << 10;
/// rowferry's own client stays below this. Larger messages have a pool of their own, so that they
/// never hold up its steps.
const USUAL_BYTES: usize = 8 << 20;
const POOL_BYTES: usize = limits::MESSAGE_BYTES;
const STALL_POLL: Duration = Duration::from_millis(250);
/// The longest wait for room, and for the next bytes of a request.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// For usual messages, and for large ones.
struct Pools([Arc<Semaphore>; 2]);

impl Default for Pools {
    fn default() -> Self {
        Self([2 * POOL_BYTES, POOL_BYTES].map(|bytes| Arc::new(Semaphore::new(bytes))))
    }
}

impl Pools {
    fn of(&self, bytes: usize) -> Arc<Semaphore> {
        self.0[usize::from(bytes > USUAL_BYTES)].clone()
    }
}

/// One server's room for messages.
#[derive(Default)]
pub(crate) struct InFlight {
    /// A reply that moves no piece for this long gives way to other connections' calls.
    stall: Duration,
    requests: Pools,
    replies: Pools,
    unread: Mutex<Vec<Weak<Reservation>>>,
}

impl InFlight {
    pub(crate) fn new(stall: Duration) -> Self {
        Self { stall, ..Self::default() }
    }
}

/// The room of one reply, which is free again once its last piece has left the server.
struct Reservation {
    permit: OwnedSemaphorePermit,
    connection: Arc<Connection>,
    /// Absent until the reply is ready.
    last_moved: Mutex<Option<Instant>>,
}

struct Piece(Bytes, Arc<Reservation>);

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        *self.1.last_moved.lock() = Some(Instant::now());
    }
}

fn busy() -> Status {
    let why =
        "the server has too much data in flight; read the replies of earlier calls, and try again";
    let mut status = Status::unavailable(why);
    status.metadata_mut().insert(RETRY_AFTER, 100.into());
    status
}

/// One call's share of the room.
pub struct CallQuota {
    server: Arc<InFlight>,
    connection: Arc<Connection>,
    request: Mutex<Option<OwnedSemaphorePermit>>,
    reply: Mutex<Option<Arc<Reservation>>>,
    bundle: OnceLock<BundleRoom>,
}

/// The calls of a bundle reserve their room at once. Taking it bit by bit could leave all bundles waiting.
struct BundleRoom {
    bytes: usize,
    used: AtomicUsize,
    reserved: OnceCell<()>,
}

impl CallQuota {
    pub(crate) fn new(server: Arc<InFlight>, connection: Arc<Connection>) -> Self {
        Self {
            server,
            connection,
            request: Mutex::default(),
            reply: Mutex::default(),
            bundle: OnceLock::new(),
        }
    }

    /// Reads the request, or refuses it if there is no room: waiting would block the connection's
    /// other calls, which share its flow control.
    pub(crate) async fn receive<M: Message + Default>(
        &self,
        method: &str,
        mut body: Body,
    ) -> Result<M, Status> {
        // A round needs every worker's part at once, and is bounded by the job's timeout instead.
        let is_round = matches!(method, "Send" | "Commit" | "Exchange" | "Bundle");
        let free = if is_round { USUAL_BYTES } else { FREE_BYTES };
        let mut message = Incoming::new(limits::MESSAGE_BYTES);
        let mut permit = None;
        let stalled =
            |_| Status::unavailable(format!("no more of the request came in {LONGEST_WAIT:?}"));
        while let Some(frame) = timeout(LONGEST_WAIT, body.frame()).await.map_err(stalled)? {
            message.push(frame?)?;
            if let Some(bytes) = message.length.filter(|&bytes| bytes > free && permit.is_none()) {
                let room = self.server.requests.of(bytes).try_acquire_many_owned(bytes as u32);
                permit = Some(room.map_err(|_| busy())?);
            }
        }
        *self.request.lock() = permit.filter(|_| !is_round);
        message.finish()?.ok_or_else(unary::ends_early)
    }

    /// Makes this the quota of a bundle, whose calls' replies take at most `bytes` together.
    pub(crate) fn share_among_bundle(&self, bytes: usize) {
        let room = || BundleRoom { bytes, used: AtomicUsize::new(0), reserved: OnceCell::new() };
        self.bundle.get_or_init(room);
    }

    /// Waits until there is room for a reply of up to [`limits::MESSAGE_BYTES`].
    pub(crate) async fn reserve_reply(&self, bytes: usize) -> Result<(), Status> {
        let Some(room) = self.bundle.get() else { return self.reserve(bytes).await };
        if room.used.fetch_add(bytes, Relaxed) + bytes > room.bytes {
            return Err(Status::out_of_range(format!(
                "the bundle's rows take more than its `reply_bytes`, {}",
                room.bytes
            )));
        }
        room.reserved.get_or_try_init(|| self.reserve(room.bytes)).await.copied()
    }

    async fn reserve(&self, bytes: usize) -> Result<(), Status> {
        if bytes <= FREE_BYTES {
            return Ok(());
        }
        let pool = self.server.replies.of(bytes);
        let start = Instant::now();
        let mut room = std::pin::pin!(pool.clone().acquire_many_owned(bytes as u32));
        let permit = loop {
            match timeout(STALL_POLL, &mut room).await {
                Ok(permit) => break permit.map_err(|_| busy())?,
                Err(_) if start.elapsed() > LONGEST_WAIT => return Err(busy()),
                Err(_) => self.close_stalled(&pool),
            }
        };
        let connection = self.connection.clone();
        let reservation =
            Arc::new(Reservation { permit, connection, last_moved: Mutex::new(None) });
        let mut unread = self.server.unread.lock();
        if unread.len() == unread.capacity() {
            unread.retain(|earlier| earlier.strong_count() > 0);
            let alive = unread.len();
            unread.reserve(alive);
        }
        unread.push(Arc::downgrade(&reservation));
        *self.reply.lock() = Some(reservation);
        Ok(())
    }

    /// A client that is slow to read may hold up its own calls, but not those of others.
    fn close_stalled(&self, pool: &Arc<Semaphore>) {
        // A thousand calls of one connection may be waiting, and one check does for them all.
        let mut last_check = self.connection.last_stall_check.lock();
        if last_check.is_some_and(|at| at.elapsed() < STALL_POLL) {
            return;
        }
        *last_check = Some(Instant::now());
        for reply in self.server.unread.lock().iter().filter_map(Weak::upgrade) {
            let has_stalled =
                reply.last_moved.lock().is_some_and(|at| at.elapsed() > self.server.stall);
            if has_stalled
                && Arc::ptr_eq(reply.permit.semaphore(), pool)
                && !Arc::ptr_eq(&reply.connection, &self.connection)
                && reply.connection.close()
            {
                tracing::warn!(peer = ?reply.connection.peer, "closed a connection that reads no replies");
            }
        }
    }

    pub(crate) fn send(&self, message: &impl Message) -> Body {
        let body = unary::reply_body(message);
        let Some(reservation) = self.reply.lock().take() else { return body };
        *reservation.last_moved.lock() = Some(Instant::now());
        // HTTP/2 keeps a piece long after it has taken it from the body.
        let hold = move |bytes| Bytes::from_owner(Piece(bytes, reservation.clone()));
        Body::new(body.map_frame(move |frame| frame.map_data(&hold)))
    }
}
