//! Turns a process's first SIGINT or SIGTERM into a flag, beside any handler of the program's own.
//!
//! `signal_hook` cannot do this: it sets its handler only once, and Python replaces handlers at will.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use libc::{SA_ONSTACK, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGINT, SIGTERM};
use libc::{sigaction, sighandler_t, siginfo_t};
use parking_lot::Mutex;
use signal_hook::low_level::emulate_default_handler;

/// Signals that come this close together are one request: `timeout` sends its signal twice.
pub(crate) const DUPLICATE_WINDOW: Duration = Duration::from_millis(500);

const SIGNALS: [c_int; 2] = [SIGINT, SIGTERM];

type PlainHandler = extern "C" fn(c_int);
type HandlerWithInfo = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The process that watches. Its forks, such as a data loader's workers, do not.
static WATCHER: AtomicU32 = AtomicU32::new(0);
static WATCHES: AtomicUsize = AtomicUsize::new(0);
/// The first signal in the low byte, and above it the milliseconds since `EPOCH`. Or else 0.
static FIRST: AtomicU64 = AtomicU64::new(0);
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// What each of `SIGNALS` did before. These are never freed, since a handler may be reading one.
static PREVIOUS: [AtomicPtr<sigaction>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];
/// Set while the previous handler runs, which may have displaced this one earlier, and call it.
static IS_CHAINING: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
/// Held to change the above outside a handler.
static CHANGING: Mutex<()> = Mutex::new(());

/// Once no `SignalWatch` lives, the signals do again what they did before.
pub struct SignalWatch(());

impl SignalWatch {
    pub(crate) fn start() -> Self {
        let _changing = CHANGING.lock();
        LazyLock::force(&EPOCH);
        if !is_watching() {
            FIRST.store(0, SeqCst);
            WATCHES.store(0, SeqCst);
        }
        WATCHER.store(std::process::id(), SeqCst);
        WATCHES.fetch_add(1, SeqCst);
        put_handler_first();
        Self(())
    }

    /// The program may have set a handler of its own since the last time.
    pub(crate) fn renew(&self) {
        let _changing = CHANGING.lock();
        put_handler_first();
    }
}

/// The signal that has come while a watch lives, or 0.
pub(crate) fn first_signal() -> i32 {
    if WATCHES.load(SeqCst) == 0 { 0 } else { (FIRST.load(SeqCst) & 0xff) as i32 }
}

impl Drop for SignalWatch {
    fn drop(&mut self) {
        if is_watching() {
            WATCHES.fetch_sub(1, SeqCst);
        }
    }
}

/// Sends this process a signal that its launcher got, unless it has had the signal itself, as all
/// in the process group `reached` have.
pub(crate) fn pass_to_self(signal: i32, reached: Option<i32>) {
    let group = rustix::process::getpgrp().as_raw_pid();
    let _changing = CHANGING.lock();
    if reached == Some(group) || (is_watching() && FIRST.load(SeqCst) != 0) {
        return;
    }
    if is_watching() {
        put_handler_first();
    }
    // SAFETY: neither call touches memory.
    unsafe { libc::kill(libc::getpid(), signal) };
}

fn is_watching() -> bool {
    WATCHER.load(SeqCst) == std::process::id() && WATCHES.load(SeqCst) > 0
}

/// Sets `handle` as the handler, unless it still is.
fn put_handler_first() {
    let own = handle as HandlerWithInfo as sighandler_t;
    for (signal, previous) in SIGNALS.into_iter().zip(&PREVIOUS) {
        // SAFETY: zeros are a valid action, and the call only fills it in.
        let mut action = unsafe {
            let mut action: sigaction = std::mem::zeroed();
            sigaction(signal, null(), &mut action);
            action
        };
        if action.sa_sigaction == own {
            continue;
        }
        previous.store(Box::into_raw(Box::new(action)), SeqCst);
        // A program's handler may rely on system calls being interrupted.
        let has_handler = ![SIG_DFL, SIG_IGN].contains(&action.sa_sigaction);
        let restart = if has_handler { action.sa_flags & SA_RESTART } else { SA_RESTART };
        action.sa_flags = SA_SIGINFO | SA_ONSTACK | restart;
        action.sa_sigaction = own;
        // SAFETY: `handle` has the signature for `SA_SIGINFO`, and neither allocates nor locks.
        unsafe { sigaction(signal, &action, null_mut()) };
    }
}

extern "C" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let slot = usize::from(signal == SIGNALS[1]);
    if IS_CHAINING[slot].swap(true, SeqCst) {
        return;
    }
    // SAFETY: it was stored before this handler was set, and is never freed.
    let previous = unsafe { &*PREVIOUS[slot].load(SeqCst) };
    let is_fatal =
        if is_watching() { is_second_request(signal) } else { previous.sa_sigaction == SIG_DFL };
    if is_fatal {
        let _ = emulate_default_handler(signal);
    }
    match previous.sa_sigaction {
        SIG_DFL | SIG_IGN => {}
        // SAFETY: the flag says which signature the previous handler has.
        handler if previous.sa_flags & SA_SIGINFO != 0 => unsafe {
            std::mem::transmute::<sighandler_t, HandlerWithInfo>(handler)(signal, info, context)
        },
        // SAFETY: as above.
        handler => unsafe { std::mem::transmute::<sighandler_t, PlainHandler>(handler)(signal) },
    }
    IS_CHAINING[slot].store(false, SeqCst);
}

/// Notes the signal if it is the first.
fn is_second_request(signal: c_int) -> bool {
    let now = EPOCH.elapsed().as_millis() as u64;
    match FIRST.compare_exchange(0, now << 8 | signal as u64, SeqCst, SeqCst) {
        Ok(_) => false,
        Err(first) => Duration::from_millis(now.saturating_sub(first >> 8)) >= DUPLICATE_WINDOW,
    }
}
