//! What a client is told.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use http_body_util::Full;
use serde::Serialize;
use serde_json::json;

pub(crate) type Reply = Response<Full<Bytes>>;

pub(crate) fn with_header(mut reply: Reply, name: HeaderName, value: &'static str) -> Reply {
    reply.headers_mut().insert(name, HeaderValue::from_static(value));
    reply
}

pub(crate) fn of_type(content_type: &'static str, body: Vec<u8>) -> Reply {
    with_header(Response::new(body.into()), header::CONTENT_TYPE, content_type)
}

pub(crate) fn json(body: &impl Serialize) -> Reply {
    let mut bytes = serde_json::to_vec(body).expect("its keys are strings");
    bytes.push(b'\n');
    of_type("application/json", bytes)
}

pub(crate) fn refusal(status: StatusCode, why: impl ToString) -> Reply {
    let mut reply = json(&json!({"error": why.to_string()}));
    *reply.status_mut() = status;
    reply
}

/// For a request that was not read to its end.
pub(crate) fn last_refusal(status: StatusCode, why: impl ToString) -> Reply {
    with_header(refusal(status, why), header::CONNECTION, "close")
}
