//! Protobuf for tonic, with a check that decoding will not take far more memory than the message.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

use crate::limits;

/// Sends `S` and receives `R`.
pub(crate) struct Protobuf<S, R>(PhantomData<fn(S) -> R>);

impl<S, R> Default for Protobuf<S, R> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<S: Message + 'static, R: Message + Default + 'static> Codec for Protobuf<S, R> {
    type Encode = S;
    type Decode = R;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<S: Message, R> Encoder for Protobuf<S, R> {
    type Item = S;
    type Error = Status;

    fn encode(&mut self, message: S, wire: &mut EncodeBuf<'_>) -> Result<(), Status> {
        // Growing step by step would copy a big payload again.
        wire.reserve(message.encoded_len());
        message.encode(wire).map_err(|error| Status::internal(error.to_string()))
    }
}

impl<S, R: Message + Default> Decoder for Protobuf<S, R> {
    type Item = R;
    type Error = Status;

    fn decode(&mut self, wire: &mut DecodeBuf<'_>) -> Result<Option<R>, Status> {
        let wire = wire.copy_to_bytes(wire.remaining());
        check_field_count(&wire)?;
        R::decode(wire).map(Some).map_err(malformed)
    }
}

fn malformed(error: prost::DecodeError) -> Status {
    Status::invalid_argument(error.to_string())
}

/// An empty variable is two bytes on the wire and hundreds in memory.
fn check_field_count(mut wire: &[u8]) -> Result<(), Status> {
    for _ in 0..=limits::FIELDS {
        if wire.is_empty() {
            return Ok(());
        }
        let (field, wire_type) = decode_key(&mut wire).map_err(malformed)?;
        skip_field(wire_type, field, &mut wire, DecodeContext::default()).map_err(malformed)?;
    }
    let most = limits::FIELDS;
    Err(Status::out_of_range(format!(
        "a message has at most {most} variables; send them in several"
    )))
}
