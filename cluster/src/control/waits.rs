//! What a rank has started, and what its threads wait for.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::deadlock::{Blocked, Progress};

// Stands for a thread, and ends with it.
thread_local!(static THREAD: Arc<()> = Arc::default());

/// What the coordinator needs to know of a rank in order to find a deadlock.
#[derive(Default)]
pub struct Waits(Mutex<State>);

#[derive(Default)]
struct State {
    started: Progress,
    /// The optimizer of the last round.
    optimizer: String,
    /// The threads that have started a collective or a round, and so may start the next.
    callers: Vec<Caller>,
}

struct Caller {
    thread: Weak<()>,
    need: Option<Progress>,
}

impl State {
    fn this_caller(&mut self) -> Option<&mut Caller> {
        let own = THREAD.try_with(Arc::as_ptr).ok()?;
        self.callers.iter_mut().find(|caller| caller.thread.as_ptr() == own)
    }

    fn note_caller(&mut self) {
        if self.this_caller().is_none() {
            self.callers.retain(|caller| caller.thread.strong_count() > 0);
            let thread = THREAD.try_with(Arc::downgrade).unwrap_or_default();
            self.callers.push(Caller { thread, need: None });
        }
    }
}

impl Waits {
    /// Returns what that collective needs of all ranks.
    pub fn start_collective(&self) -> Progress {
        let mut state = self.0.lock();
        state.note_caller();
        state.started.collectives += 1;
        Progress { rounds: 0, ..state.started }
    }

    pub fn start_round(&self, optimizer: &str) {
        let mut state = self.0.lock();
        state.note_caller();
        state.started.rounds += 1;
        optimizer.clone_into(&mut state.optimizer);
    }

    pub fn started(&self) -> Progress {
        self.0.lock().started
    }

    /// Runs `wait`, which cannot succeed until all ranks have started as much as `need`.
    pub fn during<T>(&self, need: Progress, wait: impl FnOnce() -> T) -> T {
        self.set_need(Some(need));
        let outcome = wait();
        self.set_need(None);
        outcome
    }

    fn set_need(&self, need: Option<Progress>) {
        if let Some(caller) = self.0.lock().this_caller() {
            caller.need = need;
        }
    }

    pub(super) fn blocked(&self) -> Option<Blocked> {
        let state = self.0.lock();
        let alive = state.callers.iter().filter(|caller| caller.thread.strong_count() > 0);
        let needs: Vec<Progress> = alive.map(|caller| caller.need).collect::<Option<_>>()?;
        let optimizer = state.optimizer.clone();
        (!needs.is_empty()).then_some(Blocked { started: state.started, optimizer, needs })
    }
}
