//! Turns a process's first SIGINT or SIGTERM into a flag.

use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::{Error, Result};

/// Signals that come this close together are one request: `timeout` sends its signal twice.
pub const SIGNAL_ECHO: Duration = Duration::from_millis(500);

struct State {
    watches: usize,
    first: Option<(i32, Instant)>,
}

static STATE: Mutex<State> = Mutex::new(State { watches: 0, first: None });

/// Handlers cannot be taken back, so one listener serves the process for good.
static LISTENER: LazyLock<io::Result<()>> = LazyLock::new(|| {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let listen = move || signals.forever().for_each(heed);
    std::thread::Builder::new().name("rf-signals".to_owned()).spawn(listen).map(drop)
});

fn heed(signal: i32) {
    let mut state = STATE.lock();
    match state.first {
        Some((_, at)) if at.elapsed() < SIGNAL_ECHO => {}
        None if state.watches > 0 => state.first = Some((signal, Instant::now())),
        _ => drop(emulate_default_handler(signal)),
    }
}

/// Once no `Watch` lives, the signals end the process again.
pub(super) struct Watch(());

impl Watch {
    pub(super) fn start() -> Result<Self> {
        let mut state = STATE.lock();
        LISTENER.as_ref().map_err(Error::cannot("watch for signals"))?;
        state.first = state.first.filter(|_| state.watches > 0);
        state.watches += 1;
        Ok(Self(()))
    }

    /// The signal that has come, or 0.
    pub(super) fn signal(&self) -> i32 {
        STATE.lock().first.map_or(0, |(signal, _)| signal)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        STATE.lock().watches -= 1;
    }
}
