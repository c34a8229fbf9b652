//! The steps since all rows were last up to date, and their products.

use rowferry_kernels::{Drift, Gap};

use super::idle_step::IdleStep;
use super::tail::Tail;

/// No history is longer. Stamps are f32, which counts that far exactly.
pub(crate) const MOST_STEPS: usize = 1 << 16;
/// A product over steps is that over the rest of one block, over whole blocks, and over the last one.
/// Dividing running products would not do, since they fall to 0.
const BLOCK: usize = 64;

pub(crate) struct History {
    /// All steps before `steps`, which a row that was never stored has had too.
    earlier: Drift,
    steps: Vec<IdleStep>,
    /// For each stamp, the steps from it to the end of its block, or of the history.
    to_block_end: Vec<Drift>,
    /// For each full block, the full ones after it.
    later_blocks: Vec<Drift>,
    /// For each stamp, under Adam. Those before `first_running` have ended.
    tails: Vec<Tail>,
    first_running: usize,
}

impl History {
    pub(crate) fn starting_from(earlier: Drift) -> Self {
        Self {
            earlier,
            steps: Vec::new(),
            to_block_end: Vec::new(),
            later_blocks: Vec::new(),
            tails: Vec::new(),
            first_running: 0,
        }
    }

    /// From what [`entries`](Self::entries) gave.
    pub(crate) fn of(entries: &[IdleStep]) -> Self {
        let mut history = Self::starting_from(entries.first().map_or(Drift::NONE, IdleStep::drift));
        for &step in entries.iter().skip(1) {
            history.push(step);
        }
        history
    }

    /// For a file: the earlier steps as one, and then each since. It is empty if nothing has moved.
    pub(crate) fn entries(&self) -> Vec<IdleStep> {
        if self.steps.is_empty() && self.earlier == Drift::NONE {
            return Vec::new();
        }
        [&[self.earlier.into()], &self.steps[..]].concat()
    }

    /// The stamp of a row that is up to date.
    pub(crate) fn len(&self) -> usize {
        self.steps.len()
    }

    pub(crate) fn push(&mut self, step: IdleStep) {
        let drift = step.drift();
        self.steps.push(step);
        self.to_block_end.push(Drift::NONE);
        let last_block = self.later_blocks.len() * BLOCK;
        for product in &mut self.to_block_end[last_block..] {
            *product = product.then(&drift);
        }
        if self.len() == last_block + BLOCK {
            for product in &mut self.later_blocks {
                *product = product.then(&self.to_block_end[last_block]);
            }
            self.later_blocks.push(Drift::NONE);
        }
        if step.is_adam() {
            self.tails.push(Tail::new());
            for tail in self.tails[self.first_running..].iter_mut().filter(|tail| !tail.has_ended) {
                tail.push(&step);
            }
            let running = &self.tails[self.first_running..];
            self.first_running += running.iter().take_while(|tail| tail.has_ended).count();
        }
    }

    #[inline]
    fn drift_since(&self, stamp: usize) -> Drift {
        let Some(&own_block) = self.to_block_end.get(stamp) else { return Drift::NONE };
        let Some(later) = self.later_blocks.get(stamp / BLOCK) else { return own_block };
        let last_block = self.to_block_end.get(self.later_blocks.len() * BLOCK);
        own_block.then(later).then(last_block.unwrap_or(&Drift::NONE))
    }

    /// The steps that a row with this stamp has yet to take, if there are any.
    pub(crate) fn gap(&self, stamp: f32) -> Option<Gap<'_>> {
        let stamp = stamp as usize;
        if stamp >= self.len() {
            return None;
        }
        let drift = self.drift_since(stamp);
        Some(match self.tails.get(stamp) {
            Some(tail) => {
                let pairs_left = self.drift_since(stamp + tail.steps).ww;
                Gap { drift, pairs: &tail.pairs, pairs_left }
            }
            None => Gap { drift, pairs: &[], pairs_left: 0.0 },
        })
    }

    /// All steps ever, as they act on a row whose state began as zeros.
    pub(crate) fn whole(&self) -> Drift {
        self.earlier.then(&self.drift_since(0))
    }
}
