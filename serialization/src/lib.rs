//! Variables to bytes and back.
//!
//! A variable travels as a small *meta*, a [`sendrecv::VariableMessage`], and an *attachment* that
//! holds its values and row ids; `proto/sendrecv.proto` specifies both. Start reading at
//! [`Envelope`], which pairs the two as a protobuf message. [`Layout`] is a meta that has been
//! checked, and a [`Rope`] is a whole message in the pieces that it is sent or received in.
//!
//! This crate is internal and makes no compatibility promise. The bytes that it writes do.

#![allow(missing_docs)]

#[cfg(target_endian = "big")]
compile_error!("payloads are little-endian, and are copied to and from memory as they are");

mod attachment;
mod chunks;
mod envelope;
mod error;
mod layout;
mod protobuf;
#[allow(unsafe_code)]
mod rope;
mod shared;
#[allow(unsafe_code)]
mod unaligned;

/// The messages of `proto/sendrecv.proto`.
pub mod sendrecv {
    include!(concat!(env!("OUT_DIR"), "/sendrecv.rs"));
}

pub use chunks::bytes_of;
pub use envelope::Envelope;
pub use error::DecodeError;
pub use layout::Layout;
pub use rope::{Rope, RopeWriter};
pub use shared::Shared;
