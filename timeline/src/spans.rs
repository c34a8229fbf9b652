//! The calls that mark where a span begins and ends.

use std::cell::Cell;
use std::fmt::Display;
use std::time::Instant;

use crate::events::{Event, Track};
use crate::recorder;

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
    if recorder::is_on() {
        recorder::add(Event { track, name: name.to_string(), start, end: Instant::now() });
    }
}

thread_local!(static LAST_WAIT_ENDED: Cell<Option<Instant>> = const { Cell::new(None) });

/// Runs `wait`, in which the program's thread waits for `what`. The time since its last wait counts
/// as compute, so that any program has a timeline with no calls of its own.
pub fn wait<T>(what: impl Display, wait: impl FnOnce() -> T) -> T {
    if !recorder::is_on() {
        return wait();
    }
    if let Some(ended) = LAST_WAIT_ENDED.take() {
        since(ended, Track::Compute, "compute");
    }
    let waiting = span(Track::Waits, what);
    let outcome = wait();
    drop(waiting);
    LAST_WAIT_ENDED.set(Some(Instant::now()));
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::Process;
    use crate::recorder::{flush, start};

    #[test]
    fn a_second_job_of_a_process_gets_its_own_file() {
        let folder = tempfile::tempdir().unwrap();
        for (run, name) in (0..).zip(["one", "two"]) {
            let process = Process { number: 1, name: String::new() };
            start(&folder.path().join(name), Some(run), process).unwrap();
            drop(span(Track::Calls, format_args!("job {name}")));
        }
        flush();
        for (own, other) in [("one", "two"), ("two", "one")] {
            let text = std::fs::read_to_string(folder.path().join(own)).unwrap();
            assert!(text.contains(&format!("job {own}")) && !text.contains(other), "{text}");
        }
    }
}
