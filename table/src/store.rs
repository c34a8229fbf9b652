//! Where the values of rows lie. Everything else knows a row only by its slot.

use std::io;

use crate::pages::Pages;

/// Records of one length in numbered slots, reached a batch at a time.
///
/// A store lends its memory instead of copying: `visit(values, places)` finds the record of
/// `slots[i]` at `values[places[i] * stride..]`. The place of `ABSENT` is `ABSENT`. A call that
/// succeeds has visited once, and one that fails has changed nothing.
#[allow(clippy::type_complexity)]
pub trait RowStore: Send + Sync {
    /// Makes sure that so many slots exist. A lack of room is [`io::ErrorKind::OutOfMemory`].
    fn grow_to(&mut self, slots: usize) -> io::Result<()>;

    /// Shows the records in `slots`, which may repeat.
    fn read(&self, slots: &[u32], visit: &mut dyn FnMut(&[f32], &[u32])) -> io::Result<()>;

    /// Lets the records in the distinct `slots` be changed.
    fn write(&mut self, slots: &[u32], visit: &mut dyn FnMut(&mut [f32], &[u32]))
    -> io::Result<()>;

    /// Lets forked children read the records, until the store next grows.
    fn show_to_forks(&self) {}
}

/// All records in one slab on huge pages, where each one's place is its slot.
pub struct MemoryStore {
    slab: Pages<f32>,
    stride: usize,
}

impl MemoryStore {
    pub fn new(stride: usize) -> Self {
        Self { slab: Pages::empty(), stride }
    }
}

impl RowStore for MemoryStore {
    fn grow_to(&mut self, slots: usize) -> io::Result<()> {
        self.slab.grow_to(slots * self.stride)
    }

    fn read(&self, slots: &[u32], visit: &mut dyn FnMut(&[f32], &[u32])) -> io::Result<()> {
        visit(&self.slab, slots);
        Ok(())
    }

    fn write(
        &mut self,
        slots: &[u32],
        visit: &mut dyn FnMut(&mut [f32], &[u32]),
    ) -> io::Result<()> {
        visit(&mut self.slab, slots);
        Ok(())
    }

    fn show_to_forks(&self) {
        self.slab.show_to_forks();
    }
}
