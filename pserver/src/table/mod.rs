//! One shard of one table: an index from id to slot, and a slab of rows.

mod buckets;
mod index;
mod pages;
mod spec;

use std::io;
use std::ops::Range;

use index::Index;
use pages::Pages;
use rowferry_kernels::{ABSENT, gather, initial_rows, scatter, update_rows};
pub(crate) use spec::Spec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::proto::Optimizer;
use crate::rule;

/// Rows are handled about this many values at a time, so that each pass over a block finds in the
/// cache what the pass before it touched.
const BLOCK_VALUES: usize = 1 << 14;

pub(crate) struct Table {
    spec: Spec,
    index: Index,
    slab: Pages<f32>,
    rows: usize,
    /// The updates so far, also those that touched no row of this shard.
    steps: u64,
}

impl Table {
    pub(crate) fn new(spec: Spec, partitions: Range<usize>) -> Self {
        Self { spec, index: Index::new(partitions), slab: Pages::empty(), rows: 0, steps: 0 }
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    fn block_rows(&self) -> usize {
        BLOCK_VALUES.div_ceil(self.spec.width)
    }

    /// The weights of `ids`, in their order. An absent id reads as its initial value.
    pub(crate) fn read(&self, ids: &[u64]) -> Vec<f32> {
        let Spec { width, stride, .. } = self.spec;
        let mut values = Vec::with_capacity(ids.len() * width);
        for ids in ids.chunks(self.block_rows()) {
            let slots = self.index.find(ids);
            let start = values.len();
            values.resize(start + ids.len() * width, 0.0);
            let block = &mut values[start..];
            gather(&self.slab, stride, width, &slots, block);
            let (positions, absent) = absent_ids(ids, &slots);
            scatter(&self.initial_weights(&absent), width, &positions, width, block);
        }
        values
    }

    fn initial_weights(&self, ids: &[u64]) -> Vec<f32> {
        let Spec { distribution, key, width, .. } = self.spec;
        let mut weights = vec![0.0; ids.len() * width];
        initial_rows(distribution, key, ids, width, &mut weights);
        weights
    }

    /// Starts the next update, whose rows then come through [`Self::update`].
    pub(crate) fn begin_step(&mut self) {
        self.steps += 1;
    }

    /// Applies one merged gradient to each of the distinct `ids`, creating absent rows first.
    pub(crate) fn update(
        &mut self,
        optimizer: &Optimizer,
        ids: &[u64],
        gradients: &[f32],
    ) -> io::Result<()> {
        let Some(rule) = rule::at_step(optimizer, self.steps) else { return Ok(()) };
        let (width, stride, rows) = (self.spec.width, self.spec.stride, self.block_rows());
        for (ids, gradients) in ids.chunks(rows).zip(gradients.chunks(rows * width)) {
            let mut slots = self.index.find(ids);
            let (positions, absent) = absent_ids(ids, &slots);
            for (position, slot) in positions.into_iter().zip(self.create(&absent)?) {
                slots[position as usize] = slot;
            }
            update_rows(rule, &mut self.slab, stride, width, &slots, gradients);
        }
        Ok(())
    }

    /// Gives each id a row with its initial weights and state, and returns their slots.
    fn create(&mut self, ids: &[u64]) -> io::Result<Vec<u32>> {
        let (width, stride) = (self.spec.width, self.spec.stride);
        let rows = self.rows + ids.len();
        if rows >= ABSENT as usize {
            return Err(io::Error::other("a shard holds at most 2³² - 1 rows of one table"));
        }
        self.slab.grow_to(rows * stride)?;
        self.index.reserve(ids)?;
        let slots: Vec<u32> = (self.rows as u32..rows as u32).collect();
        self.index.insert(ids, &slots);
        self.slab[self.rows * stride..rows * stride].fill(self.spec.declared.initial_accumulator);
        scatter(&self.initial_weights(ids), width, &slots, stride, &mut self.slab);
        self.rows = rows;
        Ok(slots)
    }

    /// The wrapping sum of a hash of each row's name, id and weights: the same at any sharding.
    pub(crate) fn digest(&self) -> u128 {
        let name = xxh3_64(self.spec.name().as_bytes());
        let Spec { width, stride, .. } = self.spec;
        let (mut entries, mut digest) = (self.index.entries(), 0u128);
        loop {
            let (ids, slots): (Vec<u64>, Vec<u32>) =
                entries.by_ref().take(self.block_rows()).unzip();
            if ids.is_empty() {
                return digest;
            }
            let mut weights = vec![0.0; ids.len() * width];
            gather(&self.slab, stride, width, &slots, &mut weights);
            for (id, row) in ids.into_iter().zip(weights.chunks(width)) {
                digest =
                    digest.wrapping_add(xxh3_128_with_seed(bytemuck::cast_slice(row), name ^ id));
            }
        }
    }
}

/// The positions that have no slot, and the ids there.
fn absent_ids(ids: &[u64], slots: &[u32]) -> (Vec<u32>, Vec<u64>) {
    // Writing every position and keeping some spares a branch that cannot be predicted.
    let (mut positions, mut count) = (vec![0; ids.len()], 0);
    for (position, &slot) in slots.iter().enumerate() {
        positions[count] = position as u32;
        count += usize::from(slot == ABSENT);
    }
    positions.truncate(count);
    let absent = positions.iter().map(|&position| ids[position as usize]).collect();
    (positions, absent)
}
