//! One gRPC message as an HTTP body, and back, without copying its payloads.
//!
//! tonic carries the bodies. Its own codec would copy each into one buffer at both ends, which is a
//! third of all the copies that rows go through.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version, header};
use http_body::Frame;
use http_body_util::BodyExt;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use rowferry_serialization::{Rope, RopeWriter};
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::limits;

const CONTENT_TYPE: &str = "application/grpc";
/// gRPC's header for a server that is only busy, in milliseconds.
pub(crate) const RETRY_AFTER: &str = "grpc-retry-pushback-ms";
/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
/// A message leaves in pieces of at most this, so that a slow reader can be told from none.
const PIECE_BYTES: usize = 5 << 20;

struct Outgoing {
    message: Rope,
    trailers: Option<HeaderMap>,
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let length = self.message.chunk().len().min(PIECE_BYTES);
        let data = (length > 0).then(|| Frame::data(self.message.copy_to_bytes(length)));
        Poll::Ready(data.or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        !self.message.has_remaining() && self.trailers.is_none()
    }
}

fn body(message: &impl Message, trailers: Option<HeaderMap>) -> Body {
    let mut wire = RopeWriter::default();
    wire.put_u8(0);
    wire.put_u32(message.encoded_len() as u32);
    message.encode_raw(&mut wire);
    Body::new(Outgoing { message: wire.finish(), trailers })
}

/// Makes a call, and returns the body of its reply.
pub async fn call(
    channel: Channel,
    path: &str,
    headers: HeaderMap,
    message: &impl Message,
) -> Result<Body, Status> {
    let mut request = Request::post(path)
        .version(Version::HTTP_2)
        .header(header::TE, "trailers")
        .header(header::CONTENT_TYPE, CONTENT_TYPE)
        .body(body(message, None))
        .map_err(|error| Status::internal(error.to_string()))?;
    request.headers_mut().extend(headers);
    let reply = channel.oneshot(request).await.map_err(|error| Status::from_error(error.into()))?;
    check_status(reply.headers())?;
    let status = reply.status();
    match status {
        _ if status.is_success() => Ok(reply.into_body()),
        StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT => {
            let why = format!("a proxy answers {status}; check that it reaches the server");
            Err(Status::unavailable(why))
        }
        _ => Err(Status::unknown(format!("it answers {status}, so it is no rowferry server"))),
    }
}

/// The HTTP response for a reply or a refusal.
pub fn respond(answer: Result<Body, Status>) -> Response<Body> {
    let mut reply = answer.map_or_else(Status::into_http, Response::new);
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE));
    reply
}

/// The body of a successful reply.
pub fn reply_body(message: &impl Message) -> Body {
    body(message, Some(HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())])))
}

/// The error that headers or trailers report, if any.
fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    match Status::from_header_map(headers) {
        Some(status) if status.code() != Code::Ok => Err(status),
        _ => Ok(()),
    }
}

/// The refusal of a message that was cut short.
pub fn ends_early() -> Status {
    Status::invalid_argument("the message ends early")
}

/// Reads a body that holds one message of at most `most` bytes, or none.
pub async fn receive_up_to<M: Message + Default>(
    mut body: Body,
    most: usize,
) -> Result<Option<M>, Status> {
    let mut message = Incoming::new(most);
    while let Some(frame) = body.frame().await {
        message.push(frame?)?;
    }
    message.finish()
}

/// A message that arrives frame by frame.
#[derive(Default)]
pub(crate) struct Incoming {
    most: usize,
    prefix: Vec<u8>,
    /// The bytes that it will have, once that is known.
    pub length: Option<usize>,
    wire: RopeWriter,
}

impl Incoming {
    pub(crate) fn new(most: usize) -> Self {
        Self { most, ..Self::default() }
    }

    pub(crate) fn push(&mut self, frame: Frame<Bytes>) -> Result<(), Status> {
        let mut data = match frame.into_data() {
            Ok(data) => data,
            Err(frame) => return check_status(&frame.into_trailers().unwrap_or_default()),
        };
        if self.length.is_none() {
            self.prefix.put((&mut data).take(PREFIX_BYTES - self.prefix.len()));
            if let Some(prefix) = self.prefix.first_chunk() {
                self.length = Some(check_prefix(prefix, self.most)?);
            }
        }
        self.wire.put(data);
        if self.wire.written() > self.length.unwrap_or(0) {
            return Err(Status::invalid_argument("a call has one message, but more came"));
        }
        Ok(())
    }

    pub(crate) fn finish<M: Message + Default>(self) -> Result<Option<M>, Status> {
        match self.length {
            None if self.prefix.is_empty() => Ok(None),
            Some(length) if length == self.wire.written() => decode(self.wire.finish()).map(Some),
            _ => Err(ends_early()),
        }
    }
}

fn check_prefix(prefix: &[u8; PREFIX_BYTES], most: usize) -> Result<usize, Status> {
    let [is_compressed, length @ ..] = *prefix;
    let length = u32::from_be_bytes(length) as usize;
    if is_compressed != 0 {
        return Err(Status::unimplemented("the message is compressed; turn compression off"));
    }
    if length > most {
        return Err(Status::out_of_range(format!(
            "the message has {length} bytes, and the limit is {most}; send it in parts"
        )));
    }
    Ok(length)
}

/// Decodes a message, unless that would take far more memory than it does on the wire. An empty
/// variable is two bytes on the wire and hundreds in memory.
pub(crate) fn decode<M: Message + Default>(wire: impl Buf + Clone) -> Result<M, Status> {
    let malformed = |error: prost::DecodeError| Status::invalid_argument(error.to_string());
    let mut rest = wire.clone();
    for _ in 0..=limits::FIELDS {
        if !rest.has_remaining() {
            return M::decode(wire).map_err(malformed);
        }
        let (field, wire_type) = decode_key(&mut rest).map_err(malformed)?;
        skip_field(wire_type, field, &mut rest, DecodeContext::default()).map_err(malformed)?;
    }
    let why = format!("a message has at most {} variables; send them in several", limits::FIELDS);
    Err(Status::out_of_range(why))
}
