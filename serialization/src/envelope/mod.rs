//! A meta and its attachment. `parts` defines the [`Envelope`], `protobuf` puts it on the wire, and
//! `variable` copies a variable out of it.

mod parts;
mod protobuf;
mod variable;

pub use parts::Envelope;
