//! Changes of some rows, between steps.

use std::io;
use std::ops::Range;

use rowferry_kernels::{ABSENT, catch_up_rows};

use super::rows::Table;
use crate::records::absent_ids;

impl Table {
    /// Gives the distinct `ids` these weights and fresh optimizer state, whatever their counts.
    pub fn set(&mut self, ids: &[u64], weights: &[f32]) -> io::Result<()> {
        let width = self.spec.width;
        let rows = self.block_rows();
        for (ids, weights) in ids.chunks(rows).zip(weights.chunks(rows * width)) {
            // Deleting first frees the slots that the same ids then take again.
            self.delete(ids);
            let slots = self.store_records(ids, &self.fresh_records(weights))?;
            self.rows.touch(&slots);
            check_all_fit(ids, &slots)?;
        }
        Ok(())
    }

    /// Gives the distinct `ids` these weights. Their optimizer state stays as it reads now.
    pub fn set_weights(&mut self, ids: &[u64], weights: &[f32]) -> io::Result<()> {
        self.overwrite(ids, 0..self.spec.width, weights)
    }

    /// Gives the distinct `ids` this optimizer state. Their weights stay as they read now.
    pub fn set_state(&mut self, ids: &[u64], state: &[f32]) -> io::Result<()> {
        self.overwrite(ids, self.spec.width..self.spec.width + self.spec.state_width(), state)
    }

    fn overwrite(&mut self, ids: &[u64], columns: Range<usize>, given: &[f32]) -> io::Result<()> {
        self.note_change();
        let (width, stride) = (self.spec.width, self.rows.stride);
        let rows = self.block_rows();
        for (ids, given) in ids.chunks(rows).zip(given.chunks(rows * columns.len())) {
            let mut slots = self.rows.find_to_change(ids, &self.resources.executor);
            self.rows.touch(&slots);
            let (positions, absent) = absent_ids(ids, &slots);
            self.counts.forget(&absent, &self.resources.executor);
            let created = self.create_rows(&absent)?;
            self.rows.touch(&created);
            check_all_fit(&absent, &created)?;
            for (position, slot) in positions.into_iter().zip(created) {
                slots[position as usize] = slot;
            }
            debug_assert!(!slots.contains(&ABSENT));
            let history = &self.history;
            self.rows.store.write(&slots, &mut |values, places| {
                if history.len() > 0 {
                    let now = history.len() as f32;
                    catch_up_rows(
                        &|stamp| history.gap(stamp),
                        (values, stride),
                        width,
                        places,
                        now,
                    );
                }
                for (&place, given) in places.iter().zip(given.chunks(columns.len())) {
                    values[place as usize * stride..][columns.clone()].copy_from_slice(given);
                }
            })?;
        }
        Ok(())
    }

    /// Sets the step count that the optimizer's rule sees. Ages keep their own count, which a
    /// checkpoint does not store apart, so the two may differ only where ages do not matter.
    pub fn set_steps(&mut self, steps: u64) -> Result<(), String> {
        if self.rows.tracks_age() && steps != self.steps {
            let name = &self.spec.name;
            return Err(format!(
                "table {name:?} expires or evicts rows by its step count, so only a checkpoint can set that"
            ));
        }
        self.steps = steps;
        self.note_change();
        Ok(())
    }

    /// Forgets the rows and counts of the distinct `ids`.
    pub fn delete(&mut self, ids: &[u64]) {
        self.note_change();
        self.rows.forget(ids, &self.resources.executor);
        self.counts.forget(ids, &self.resources.executor);
    }
}

fn check_all_fit(ids: &[u64], slots: &[u32]) -> io::Result<()> {
    if slots.len() < ids.len() {
        let why = "its memory cap leaves no room, even after evicting";
        return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
    }
    Ok(())
}
