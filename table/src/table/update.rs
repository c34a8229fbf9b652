//! A table's step.

use std::io;

use rowferry_kernels::{ABSENT, Adjustment, RowRule, catch_up_rows, update_rows};

use super::rows::Table;
use crate::budget::WhenFull;
use crate::history::{History, IdleStep, MOST_STEPS};
use crate::optimizer::Optimizer;
use crate::records::absent_ids;

/// Each thread of an executor gets this many blocks of an update at a time.
const BLOCKS_PER_THREAD: usize = 32;
/// A history that is full makes a pass over the table. It is long enough for that to cost as much as
/// this many rows a step.
const ROWS_PER_STEP: u64 = 1024;
const FEWEST_STEPS: u64 = 4096;

/// What a step does to each row that it visits.
#[derive(Clone, Copy)]
struct Visit {
    rule: RowRule,
    adjustment: Adjustment,
    /// For rules that move idle rows.
    stamp: Option<f32>,
}

impl Table {
    /// One step: applies a merged gradient, given in pieces among which no id repeats.
    pub fn update<'a>(
        &mut self,
        optimizer: &Optimizer,
        pieces: impl Iterator<Item = (&'a [u64], &'a [f32])> + Clone,
    ) -> io::Result<()> {
        self.update_adjusted(optimizer, Adjustment::default(), pieces)
    }

    /// Like `update`, for a gradient that also has a penalty or a limit.
    pub fn update_adjusted<'a>(
        &mut self,
        optimizer: &Optimizer,
        adjustment: Adjustment,
        pieces: impl Iterator<Item = (&'a [u64], &'a [f32])> + Clone,
    ) -> io::Result<()> {
        let outcome = self.step(optimizer, adjustment, pieces).inspect_err(|_| self.spoil());
        self.end_change();
        outcome
    }

    fn step<'a>(
        &mut self,
        optimizer: &Optimizer,
        adjustment: Adjustment,
        pieces: impl Iterator<Item = (&'a [u64], &'a [f32])> + Clone,
    ) -> io::Result<()> {
        let Some(rule) = optimizer.at_step(self.steps + 1) else { return Ok(()) };
        self.note_change();
        let adjustment = Adjustment { decay: optimizer.coupled_decay(), ..adjustment };
        let must_sweep = optimizer.needs_sweep() || adjustment.has_penalty();
        let sweeps = must_sweep || self.history.len() + 1 >= self.most_history();
        let stamp = if sweeps { 0 } else { self.history.len() + 1 };
        let stamp = self.spec.rule.moves_idle_rows().then_some(stamp as f32);
        let visit = Visit { rule, adjustment, stamp };
        if must_sweep {
            self.store_all_rows()?;
        }
        let mut updated = Vec::new();
        let decay = adjustment.decay + optimizer.decay_of_given_rows();
        let with_l2 = Visit { adjustment: Adjustment { decay, ..adjustment }, ..visit };
        self.update_given(with_l2, pieces, |slots| {
            if sweeps {
                updated.extend(slots.iter().filter(|&&slot| slot != ABSENT));
            }
        })?;
        if sweeps {
            self.update_others(visit, &updated)?;
        }
        if stamp.is_some() {
            self.history.push(IdleStep::of(rule, adjustment.decay));
        }
        if sweeps {
            self.history = History::starting_from(self.history.whole());
        }
        self.steps += 1;
        self.rows.end_step();
        self.counts.end_step();
        Ok(())
    }

    /// It depends on the declaration alone, so that no bit depends on the number of shards.
    fn most_history(&self) -> usize {
        let steps = self.spec.height.map_or(u64::MAX, |height| height / ROWS_PER_STEP);
        steps.clamp(FEWEST_STEPS, MOST_STEPS as u64) as usize
    }

    /// The rows that one call of `visit_rows` should get.
    fn stretch(&self) -> usize {
        // What a cap evicts must not depend on the number of threads.
        let threads = self.resources.executor.threads();
        let is_shared = threads > 1 && !self.budget.has(WhenFull::Evict);
        self.block_rows() * if is_shared { BLOCKS_PER_THREAD * threads } else { 1 }
    }

    fn update_given<'a>(
        &mut self,
        visit: Visit,
        pieces: impl Iterator<Item = (&'a [u64], &'a [f32])> + Clone,
        mut note: impl FnMut(&[u32]),
    ) -> io::Result<()> {
        let width = self.spec.width;
        let rows = self.block_rows();
        if self.budget.has(WhenFull::Evict) {
            // Otherwise an early block could evict a row that a later one updates.
            for ids in pieces.clone().flat_map(|(ids, _)| ids.chunks(rows)) {
                self.rows.touch(&self.rows.find(ids));
            }
        }
        let executor = self.resources.executor.clone();
        let stretch = self.stretch();
        let mut reads = self.slot_cache.get_mut().walk(&self.rows);
        for (ids, gradients) in
            pieces.flat_map(|(ids, values)| ids.chunks(stretch).zip(values.chunks(stretch * width)))
        {
            let cached = reads.next_slots(ids);
            let mut slots = cached.unwrap_or_else(|| self.rows.find_to_change(ids, &executor));
            for (ids, slots) in ids.chunks(rows).zip(slots.chunks_mut(rows)) {
                if slots.contains(&ABSENT) {
                    self.admit(ids, slots)?;
                }
                self.rows.touch(slots);
            }
            self.visit_rows(visit, &slots, gradients)?;
            note(&slots);
        }
        Ok(())
    }

    /// Gives all other rows the step with a gradient of zeros. Their ages stay.
    fn update_others(&mut self, visit: Visit, updated: &[u32]) -> io::Result<()> {
        self.rows.note_all_changed();
        let is_due = self.rows.used_slots_but(updated);
        let stretch = self.stretch();
        let zeros = vec![0.0; stretch.min(is_due.len()) * self.spec.width];
        for (first, is_due) in (0u32..).step_by(stretch).zip(is_due.chunks(stretch)) {
            let due = (first..).zip(is_due).filter_map(|(slot, is_due)| is_due.then_some(slot));
            let slots: Vec<u32> = due.collect();
            self.visit_rows(visit, &slots, &zeros[..slots.len() * self.spec.width])?;
        }
        Ok(())
    }

    /// In a table with a height, stores the rows that so far only read as their initial values.
    fn store_all_rows(&mut self) -> io::Result<()> {
        if self.bytes_of_unstored_rows() == 0 {
            return Ok(());
        }
        for ids in self.id_blocks() {
            let slots = self.rows.find_to_change(&ids, &self.resources.executor);
            let created = self.create_rows(&absent_ids(&ids, &slots).1)?;
            self.rows.touch(&created);
        }
        Ok(())
    }

    fn visit_rows(&mut self, visit: Visit, slots: &[u32], gradients: &[f32]) -> io::Result<()> {
        let Visit { rule, adjustment, stamp } = visit;
        let (width, stride) = (self.spec.width, self.rows.stride);
        let Self { rows, history, resources, .. } = self;
        let apply = |gradients: &[f32], places: &[u32], values: &mut [f32]| {
            if let Some(stamp) = stamp {
                catch_up_rows(&|stamp| history.gap(stamp), (values, stride), width, places, stamp);
            }
            if adjustment == Adjustment::default() {
                return update_rows(rule, values, stride, width, places, gradients);
            }
            let mut gradients = gradients.to_vec();
            adjustment.apply(values, stride, width, places, &mut gradients);
            update_rows(rule, values, stride, width, places, &gradients);
        };
        rows.store.write(slots, &mut |values, places| {
            resources.executor.by_target((gradients, width), places, (values, stride), apply);
        })
    }
}
