//! Any bytes are either refused or decode to a variable that survives a round trip.
//!
//!     RUSTC_BOOTSTRAP=1 cargo fuzz run --fuzz-dir .fuzz decode -- -max_total_time=600 -malloc_limit_mb=64

#![no_main]

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use rowferry_serialization::{Envelope, RopeWriter};

libfuzzer_sys::fuzz_target!(|wire: &[u8]| {
    let mut pieces = RopeWriter::default();
    let (front, back) = wire.split_at(wire.len() / 2);
    pieces.put(Bytes::copy_from_slice(front));
    pieces.put(Bytes::copy_from_slice(back));
    let from_rope = Envelope::decode(pieces.finish()).ok();
    assert_eq!(from_rope, Envelope::decode(front.chain(back)).ok());
    assert_eq!(from_rope, Envelope::decode(wire).ok());
    let Some(envelope) = from_rope else { return };
    let variable = envelope.to_variable();
    assert_eq!(envelope.layout().is_ok(), variable.is_ok());
    assert_eq!(envelope.value_bytes().is_ok(), variable.is_ok());
    assert!(variable.is_ok() || (envelope.values::<f32>().is_err() && envelope.ids().is_err()));
    let in_one_piece = Envelope::decode(wire).unwrap().to_variable();
    assert_eq!(in_one_piece.is_ok(), variable.is_ok());

    // Bytes are compared, since a NaN does not equal itself.
    let (Ok(variable), Ok(in_one_piece)) = (variable, in_one_piece) else { return };
    assert_eq!(*envelope.value_bytes().unwrap(), *variable.values().as_bytes());
    let encoded = Envelope::new("", variable).encode_to_vec();
    assert_eq!(Envelope::new("", in_one_piece).encode_to_vec(), encoded);
    let again = Envelope::decode(encoded.as_slice()).unwrap().to_variable().unwrap();
    assert_eq!(Envelope::new("", again).encode_to_vec(), encoded);
});
