//! What a process does and when, as a Chrome trace that all processes of a job add to.
//!
//! Until [`start`] is called, a span costs one load and records nothing.

mod events;
mod file;
mod lock;
mod recorder;

use std::cell::Cell;
use std::fmt::Display;
use std::time::Instant;

use events::Event;
pub use events::{Process, Track};
pub use recorder::{flush, start};

/// Something that goes on until this is dropped.
#[must_use = "a span ends when it is dropped"]
pub struct Span(Option<(Track, String, Instant)>);

/// Begins a span on `track`.
pub fn span(track: Track, name: impl Display) -> Span {
    Span(recorder::is_on().then(|| (track, name.to_string(), Instant::now())))
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some((track, name, start)) = self.0.take() {
            recorder::add(Event { track, name, start, end: Instant::now() });
        }
    }
}

/// Records something that began at `start` and has just ended.
pub fn since(start: Instant, track: Track, name: impl Display) {
    drop(Span(recorder::is_on().then(|| (track, name.to_string(), start))));
}

thread_local!(static LAST_WAIT_ENDED: Cell<Option<Instant>> = const { Cell::new(None) });

/// Runs `wait`, in which the program's thread waits for `what`. The time since its last wait counts
/// as compute, so that any program has a timeline with no calls of its own.
pub fn wait<T>(what: impl Display, wait: impl FnOnce() -> T) -> T {
    if !recorder::is_on() {
        return wait();
    }
    LAST_WAIT_ENDED.take().into_iter().for_each(|ended| since(ended, Track::Compute, "compute"));
    let waiting = span(Track::Waits, what);
    let outcome = wait();
    drop(waiting);
    LAST_WAIT_ENDED.set(Some(Instant::now()));
    outcome
}
