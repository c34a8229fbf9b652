//! One shard of one table: an index from id to slot, and a slab of rows.

mod buckets;
mod index;
mod pages;
mod spec;

use std::io;
use std::ops::Range;

use index::Index;
use pages::Pages;
use rowferry_kernels::{ABSENT, gather, initial_rows, update_rows};
pub(crate) use spec::Spec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::proto::Optimizer;
use crate::rule;

/// Initial values are made about this many at a time, so that they stay in the cache.
const INITIAL_BLOCK: usize = 4096;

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

    /// The weights of `ids`, in their order. An absent id reads as its initial value.
    pub(crate) fn read(&self, ids: &[u64]) -> Vec<f32> {
        let width = self.spec.width;
        let slots = self.index.find(ids);
        let mut values = vec![0.0; ids.len() * width];
        gather(&self.slab, self.spec.stride, width, &slots, &mut values);
        let (positions, absent) = absent_ids(ids, &slots);
        for_each_initial_row(&self.spec, &absent, |nth, row| {
            values[positions[nth] * width..][..width].copy_from_slice(row);
        });
        values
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
        let mut slots = self.index.find(ids);
        let (positions, absent) = absent_ids(ids, &slots);
        for (position, slot) in positions.into_iter().zip(self.create(&absent)?) {
            slots[position] = slot;
        }
        update_rows(rule, &mut self.slab, self.spec.stride, self.spec.width, &slots, gradients);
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
        let (slab, accumulator) = (&mut *self.slab, self.spec.declared.initial_accumulator);
        for_each_initial_row(&self.spec, ids, |nth, row| {
            let (weights, state) =
                slab[slots[nth] as usize * stride..][..stride].split_at_mut(width);
            weights.copy_from_slice(row);
            state.fill(accumulator);
        });
        self.rows = rows;
        Ok(slots)
    }

    /// The wrapping sum of a hash of each row's name, id and weights: the same at any sharding.
    pub(crate) fn digest(&self) -> u128 {
        let name = xxh3_64(self.spec.name().as_bytes());
        let hashes = self.index.entries().map(|(id, slot)| {
            let weights = &self.slab[slot as usize * self.spec.stride..][..self.spec.width];
            xxh3_128_with_seed(bytemuck::cast_slice(weights), name ^ id)
        });
        hashes.fold(0, u128::wrapping_add)
    }
}

/// The positions that have no slot, and the ids there.
fn absent_ids(ids: &[u64], slots: &[u32]) -> (Vec<usize>, Vec<u64>) {
    let absent = (0..ids.len()).filter(|&position| slots[position] == ABSENT);
    absent.map(|position| (position, ids[position])).unzip()
}

fn for_each_initial_row(spec: &Spec, ids: &[u64], mut visit: impl FnMut(usize, &[f32])) {
    let block_rows = INITIAL_BLOCK.div_ceil(spec.width);
    let mut block = vec![0.0; block_rows.min(ids.len()) * spec.width];
    for (number, ids) in ids.chunks(block_rows).enumerate() {
        let block = &mut block[..ids.len() * spec.width];
        initial_rows(spec.distribution, spec.key, ids, spec.width, block);
        for (offset, row) in block.chunks_exact(spec.width).enumerate() {
            visit(number * block_rows + offset, row);
        }
    }
}
