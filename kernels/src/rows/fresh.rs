//! New arrays that several threads fill, with no pass of zeros over the whole first.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::gather::{ABSENT, prefetch_ahead};
use crate::simd::dispatch_rows;

/// A part of an array that has no values yet. One of its methods must give it some.
pub struct Fresh<'a> {
    memory: &'a mut [MaybeUninit<f32>],
    written: &'a AtomicUsize,
}

impl<'a> Fresh<'a> {
    /// The part, with zeros.
    pub fn zeroed(self) -> &'a mut [f32] {
        self.memory.fill(MaybeUninit::new(0.0));
        self.written.fetch_add(self.memory.len(), Relaxed);
        // SAFETY: every element has just been written.
        unsafe { self.memory.assume_init_mut() }
    }

    /// The part, with `source[index[i] * stride..][..width]` as row `i`, or zeros for [`ABSENT`].
    pub fn gathered(
        self,
        source: &[f32],
        stride: usize,
        width: usize,
        index: &[u32],
    ) -> &'a mut [f32] {
        assert_eq!(self.memory.len(), index.len() * width, "the part needs one index for each row");
        let memory = &mut *self.memory;
        dispatch_rows!(width, move |width| {
            for (at, (out, &row)) in memory.chunks_exact_mut(width).zip(index).enumerate() {
                prefetch_ahead(source, stride, width, index, at);
                if row == ABSENT {
                    out.fill(MaybeUninit::new(0.0));
                } else {
                    out.write_copy_of_slice(&source[row as usize * stride..][..width]);
                }
            }
        });
        self.written.fetch_add(self.memory.len(), Relaxed);
        // SAFETY: the part is whole rows, and the loop wrote each.
        unsafe { self.memory.assume_init_mut() }
    }
}

/// An array of `len` values, which `build` gets in parts of `part_len` and must write.
pub(crate) fn build_in_parts(
    len: usize,
    part_len: usize,
    build: impl for<'a> FnOnce(&mut (dyn Iterator<Item = Fresh<'a>> + Send)),
) -> Vec<f32> {
    let mut values = Vec::with_capacity(len);
    let written = &AtomicUsize::new(0);
    let parts = values.spare_capacity_mut()[..len].chunks_mut(part_len);
    build(&mut parts.map(|memory| Fresh { memory, written }));
    assert_eq!(written.load(Relaxed), len, "a part was left out");
    // SAFETY: the parts are disjoint and each counts once, so all `len` elements were written.
    unsafe { values.set_len(len) };
    values
}
