//! Turns a process's first SIGINT or SIGTERM into a flag.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::{Error, Result};

/// Handlers cannot be taken back, so one set serves the process for good.
static HANDLERS: LazyLock<io::Result<Handlers>> = LazyLock::new(|| {
    let handlers = Handlers::default();
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, handlers.is_fatal.clone())?;
        flag::register(signal, handlers.is_fatal.clone())?;
        flag::register_usize(signal, handlers.seen.clone(), signal as usize)?;
    }
    Ok(handlers)
});

#[derive(Default)]
struct Handlers {
    is_fatal: Arc<AtomicBool>,
    seen: Arc<AtomicUsize>,
    watches: AtomicUsize,
}

/// Once no `Watch` lives, the signals end the process again.
pub(super) struct Watch(&'static Handlers);

impl Watch {
    pub(super) fn start() -> Result<Self> {
        let handlers = HANDLERS.as_ref().map_err(Error::cannot("watch for signals"))?;
        if handlers.watches.fetch_add(1, SeqCst) == 0 {
            handlers.seen.store(0, SeqCst);
            handlers.is_fatal.store(false, SeqCst);
        }
        Ok(Self(handlers))
    }

    /// The signal that has come, or 0.
    pub(super) fn signal(&self) -> i32 {
        self.0.seen.load(SeqCst) as i32
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.0.watches.fetch_sub(1, SeqCst) == 1 {
            self.0.is_fatal.store(true, SeqCst);
        }
    }
}
