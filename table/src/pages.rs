//! Big zeroed arrays straight from the kernel.
//!
//! Random access to gigabytes is bound by page-table walks, so these use huge pages. They also
//! grow by remapping, which copies nothing and never holds two copies.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut, RemapOptions, UncheckedAdvice};

const HUGE_PAGE: usize = 2 << 20;

/// An array in a mapping of its own.
pub struct Pages<T> {
    map: Option<MmapMut>,
    len: usize,
    /// The size from which it is worth up to a huge page of unused memory.
    least_huge: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub(crate) const fn empty() -> Self {
        Self { map: None, len: 0, least_huge: HUGE_PAGE / 2, element: PhantomData }
    }

    /// An empty array whose memory stays close to what is written of it.
    pub(crate) fn tight() -> Self {
        Self { least_huge: 16 * HUGE_PAGE, ..Self::empty() }
    }

    /// An array of at least `len` that will be used to its end at once.
    pub fn filled(len: usize) -> io::Result<Self> {
        let mut pages = Self::empty();
        pages.grow_to(len)?;
        if let Some(map) = &pages.map {
            // One call is cheaper than a fault for each page. Advice is only a hint.
            let _ = map.advise(Advice::PopulateWrite);
        }
        Ok(pages)
    }

    /// Lengthens the array to at least `len`. Pages take memory only once they are written.
    pub(crate) fn grow_to(&mut self, len: usize) -> io::Result<()> {
        if len <= self.len {
            return Ok(());
        }
        let len = len.max(self.len + self.len / 4);
        let mut bytes = len * size_of::<T>();
        let is_huge = bytes >= self.least_huge;
        if is_huge {
            // The kernel aligns a mapping to huge pages only if its size is a multiple of them.
            bytes = bytes.next_multiple_of(HUGE_PAGE);
        }
        let no_memory = |error| io::Error::new(io::ErrorKind::OutOfMemory, error);
        let map = match &mut self.map {
            None => self.map.insert(MmapMut::map_anon(bytes).map_err(no_memory)?),
            Some(map) => {
                // SAFETY: the mapping is anonymous, so all of it is backed at any length.
                unsafe { map.remap(bytes, RemapOptions::new().may_move(true)) }
                    .map_err(no_memory)?;
                map
            }
        };
        // While a forked child shared the pages, every write would copy one.
        let _ = map.advise(Advice::DontFork);
        let _ = map.advise(if is_huge { Advice::HugePage } else { Advice::NoHugePage });
        self.len = bytes / size_of::<T>();
        Ok(())
    }

    /// Gives back the memory of all whole pages from `len` on.
    pub(crate) fn zero_from(&mut self, len: usize) {
        let start = (len * size_of::<T>()).next_multiple_of(rustix::param::page_size());
        if let Some(map) = self.map.as_mut().filter(|map| start < map.len()) {
            // SAFETY: nothing borrows the array, and zeros are valid values of it.
            let _ = unsafe {
                map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, map.len() - start)
            };
        }
    }

    /// Lets forked children read the array, until it next grows.
    pub(crate) fn show_to_forks(&self) {
        if let Some(map) = &self.map {
            let _ = map.advise(Advice::DoFork);
        }
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let used = self.len * size_of::<T>();
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(&map[..used]))
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let used = self.len * size_of::<T>();
        self.map.as_mut().map_or(&mut [], |map| bytemuck::cast_slice_mut(&mut map[..used]))
    }
}
