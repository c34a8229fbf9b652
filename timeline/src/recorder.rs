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
    file: TraceFile,
    encoder: Encoder,
}

pub(crate) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub(crate) fn add(event: Event) {
    PENDING.lock().push(event);
}

/// Records this process to `path` from now until it exits. The first process of a `run` to do so
/// empties the file. A process that records already goes on as it is.
pub fn start(path: &Path, run: u64, process: Process) -> io::Result<()> {
    let mut recording = RECORDING.lock();
    if recording.is_some() {
        return Ok(());
    }
    let file = TraceFile::open(path)?;
    file.begin(run).map_err(|error| {
        io::Error::other(format!("cannot write a timeline to {}: {error}", path.display()))
    })?;
    std::thread::Builder::new().name("rf-timeline".to_owned()).spawn(|| {
        while RECORDING.lock().is_some() {
            std::thread::sleep(FLUSH_EVERY);
            flush();
        }
    })?;
    *recording = Some(Recording { path: path.to_owned(), file, encoder: Encoder::new(process) });
    IS_ON.store(true, Relaxed);
    Ok(())
}

/// Writes the spans that have ended. A failure ends the recording with a warning, and spares the job.
pub fn flush() {
    let mut recording = RECORDING.lock();
    let Some(Recording { path, file, encoder }) = &mut *recording else { return };
    let events = std::mem::take(&mut *PENDING.lock());
    if events.is_empty() {
        return;
    }
    if let Err(error) = file.append(&encoder.encode(&events)) {
        // A frozen process may hold the lock, and that is when a timeline is wanted most.
        let goes_on = error.kind() == ErrorKind::TimedOut;
        let fate = if goes_on { "has a gap" } else { "ends here" };
        let _ = writeln!(io::stderr(), "warning: the timeline {} {fate}: {error}", path.display());
        if !goes_on {
            IS_ON.store(false, Relaxed);
            *recording = None;
        }
    }
}
