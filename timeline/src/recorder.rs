//! The process's one recording: its events wait in memory, and a thread writes them now and then.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::events::{Encoder, Event, Process};
use crate::file::TraceFile;

/// A killed process loses at most its events of this long.
const FLUSH_EVERY: Duration = Duration::from_millis(500);

static IS_ON: AtomicBool = AtomicBool::new(false);
static PENDING: Mutex<Vec<Event>> = Mutex::new(Vec::new());
static RECORDING: Mutex<Option<Recording>> = Mutex::new(None);

struct Recording {
    path: PathBuf,
    run: Option<u64>,
    file: TraceFile,
    encoder: Encoder,
}

pub(crate) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub(crate) fn add(event: Event) {
    PENDING.lock().push(event);
}

/// Records this process to `path`, until it exits or starts another recording. The first process of
/// a `run` to do so empties the file; one that is in no run never does.
pub fn start(path: &Path, run: Option<u64>, process: Process) -> io::Result<()> {
    flush();
    let mut recording = RECORDING.lock();
    // Ranks may be threads of one process.
    if recording.as_ref().is_some_and(|known| (&*known.path, known.run) == (path, run)) {
        return Ok(());
    }
    let file = TraceFile::open(path)?;
    file.begin(run).map_err(|error| {
        io::Error::other(format!("cannot write a timeline to {}: {error}", path.display()))
    })?;
    if recording.is_none() {
        std::thread::Builder::new().name("rf-timeline".to_owned()).spawn(|| {
            while RECORDING.lock().is_some() {
                std::thread::sleep(FLUSH_EVERY);
                flush();
            }
        })?;
    }
    let path = path.to_owned();
    let encoder = Encoder::new(process);
    *recording = Some(Recording { path, run, file, encoder });
    IS_ON.store(true, Relaxed);
    Ok(())
}

/// Writes the spans that have ended. A failure ends the recording with a warning, and spares the job.
pub fn flush() {
    let mut recording = RECORDING.lock();
    let Some(Recording { path, file, encoder, .. }) = &mut *recording else { return };
    let events = std::mem::take(&mut *PENDING.lock());
    if events.is_empty() {
        return;
    }
    if let Err(error) = file.append(&encoder.encode(&events)) {
        // A frozen process may hold the lock, and that is when a timeline is wanted most.
        let goes_on = error.kind() == ErrorKind::TimedOut;
        let outcome = if goes_on { "has a gap" } else { "ends here" };
        let _ =
            writeln!(io::stderr(), "warning: the timeline {} {outcome}: {error}", path.display());
        if !goes_on {
            IS_ON.store(false, Relaxed);
            *recording = None;
        }
    }
}
