//! Typed values that stay in the buffer they arrived in, where its alignment allows.

use std::marker::PhantomData;
use std::ops::Deref;

use bytemuck::Pod;
use bytes::{Buf, Bytes};

use crate::{bytes_of, unaligned};

/// An immutable slice of `T` that is cheap to clone.
#[derive(Clone, Debug)]
pub struct Shared<T>(Bytes, PhantomData<T>);

impl<T: Pod + Send> Shared<T> {
    /// The `count` values at the front of `source`, which is a position in `chunks`.
    pub(crate) fn take(chunks: &[Bytes], mut source: impl Buf, count: usize) -> Self {
        if let Some(bytes) = source.chunk().get(..count * size_of::<T>())
            && bytes.as_ptr().cast::<T>().is_aligned()
            && let Some(owner) =
                chunks.iter().find(|chunk| chunk.as_ptr_range().contains(&bytes.as_ptr()))
        {
            return Self(owner.slice_ref(bytes), PhantomData);
        }
        let mut values = Vec::new();
        unaligned::append(&mut source, count, &mut values);
        values.into()
    }

    /// The values that `owner` has, which lives as long as any part of them.
    ///
    /// # Panics
    /// When they are read, if its bytes are not whole, aligned values.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self(Bytes::from_owner(owner), PhantomData)
    }

    /// The same bytes as values of another type, of the same size and alignment.
    pub fn cast<U: Pod>(self) -> Shared<U> {
        const { assert!(size_of::<T>() == size_of::<U>() && align_of::<T>() == align_of::<U>()) };
        Shared(self.0, PhantomData)
    }

    /// The values in `range`.
    pub fn slice(&self, range: std::ops::Range<usize>) -> Self {
        Self(self.bytes(range), PhantomData)
    }

    /// The bytes of the values in `range`.
    pub fn bytes(&self, range: std::ops::Range<usize>) -> Bytes {
        self.0.slice(range.start * size_of::<T>()..range.end * size_of::<T>())
    }
}

impl<T: Pod + Send> From<Vec<T>> for Shared<T> {
    fn from(values: Vec<T>) -> Self {
        Self(bytes_of(values), PhantomData)
    }
}

impl<T: Pod> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // An empty `Bytes` may point anywhere.
        if self.0.is_empty() { &[] } else { bytemuck::cast_slice(&self.0) }
    }
}
