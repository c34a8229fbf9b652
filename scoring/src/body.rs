//! Reads a request's body, within limits of size and time.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::reply::{Reply, last_refusal};

const MAX_BYTES: usize = 8 << 20;
/// In all bodies that are being read or are waiting to be scored.
pub(crate) const MAX_BYTES_IN_FLIGHT: usize = 256 << 20;
/// How long a client may send nothing in the middle of a request.
pub(crate) const STALL: Duration = Duration::from_secs(5);
const LONGEST_UPLOAD: Duration = Duration::from_secs(30);

pub(crate) struct Body {
    pub bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

/// `room` has a permit for each byte. They are taken as bytes come, so a promise costs nothing.
pub(crate) async fn read(mut incoming: Incoming, room: &Arc<Semaphore>) -> Result<Body, Reply> {
    let end = Instant::now() + LONGEST_UPLOAD;
    let mut body = Body { bytes: Vec::new(), room: None };
    loop {
        if (body.bytes.len() as u64).saturating_add(incoming.size_hint().lower()) > MAX_BYTES as u64
        {
            let why = format!(
                "the body has more than {} MiB; send its rows in several requests",
                MAX_BYTES >> 20
            );
            return Err(last_refusal(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        let data = match timeout_at(end.min(Instant::now() + STALL), incoming.frame()).await {
            Ok(None) => return Ok(body),
            Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
            Ok(Some(Err(why))) => {
                let why = format!(
                    "the body is cut short or badly framed ({why}); check its Content-Length"
                );
                return Err(last_refusal(StatusCode::BAD_REQUEST, why));
            }
            Err(_) => {
                let why = format!(
                    "the body stopped after {} bytes; send all that Content-Length says within \
                     {LONGEST_UPLOAD:?}, with no pause of {STALL:?}",
                    body.bytes.len()
                );
                return Err(last_refusal(StatusCode::REQUEST_TIMEOUT, why));
            }
        };
        let Ok(more) = room.clone().try_acquire_many_owned(data.len() as u32) else {
            let why = "too many requests are waiting; try again soon";
            return Err(last_refusal(StatusCode::SERVICE_UNAVAILABLE, why));
        };
        match &mut body.room {
            Some(room) => room.merge(more),
            None => body.room = Some(more),
        }
        body.bytes.extend_from_slice(&data);
    }
}
