//! Sync mode, without I/O: trainers read until all have passed the fetch barrier, and then send
//! until all have passed the batch barrier.

use std::collections::HashSet;
use std::net::SocketAddr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Get,
    Send,
}

/// A barrier does not say which trainer it is from, so its connection stands for that trainer.
pub(super) type Caller = Option<SocketAddr>;

pub(super) struct Phases {
    pub phase: Phase,
    trainers: usize,
    /// The trainers that have left.
    left: HashSet<usize>,
    /// The live trainers that have passed this phase's barrier.
    passed: Vec<Caller>,
    /// How many passed it and then left.
    departed: usize,
}

impl Phases {
    pub(super) fn new(trainers: usize) -> Self {
        Self { phase: Phase::Get, trainers, left: HashSet::new(), passed: Vec::new(), departed: 0 }
    }

    fn live(&self) -> usize {
        self.trainers - self.left.len()
    }

    pub(super) fn has_left(&self, trainer: usize) -> bool {
        self.left.contains(&trainer)
    }

    pub(super) fn has_passed(&self, caller: Caller) -> bool {
        self.passed.contains(&caller)
    }

    /// A trainer passes the barrier. If that ends a round of sends, returns how many took part.
    pub(super) fn pass(&mut self, caller: Caller) -> Option<usize> {
        self.passed.push(caller);
        self.advance()
    }

    /// A trainer leaves. Returns as [`Self::pass`] does.
    pub(super) fn leave(&mut self, trainer: usize, caller: Caller) -> Option<usize> {
        self.left.insert(trainer);
        // Otherwise its last barrier would count for a trainer that is still at work.
        if let Some(at) = self.passed.iter().position(|&other| other == caller) {
            self.passed.swap_remove(at);
            self.departed += 1;
        }
        let ended = self.advance();
        if self.live() == 0 {
            *self = Self::new(self.trainers);
        }
        ended
    }

    fn advance(&mut self) -> Option<usize> {
        if self.passed.len() < self.live() {
            return None;
        }
        let passed = self.passed.drain(..).count() + std::mem::take(&mut self.departed);
        let was_sending = self.phase == Phase::Send;
        self.phase = if was_sending { Phase::Get } else { Phase::Send };
        was_sending.then_some(passed)
    }

    pub(super) fn describe_wait(&self) -> String {
        let barrier = if self.phase == Phase::Get { "fetch" } else { "batch" };
        let missing = self.live() - self.passed.len();
        let live = self.live();
        format!("{missing} of {live} trainers have not reached the {barrier} barrier")
    }
}
