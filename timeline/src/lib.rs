//! What a process does and when, as a Chrome trace that all processes of a job add to.
//!
//! Until [`start`] is called, a span costs one load and records nothing.

mod events;
mod file;
mod lock;
mod recorder;
mod spans;

pub use events::{Process, Track};
pub use recorder::{flush, start};
pub use spans::{Span, since, span, wait};
