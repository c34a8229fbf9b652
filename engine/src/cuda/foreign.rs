//! Streams and memory that another library owns. Only the caller can know that they are valid.

#![allow(unsafe_code)]

use std::ffi::c_void;

use rowferry_kernels::cuda::Span;

use super::tensor::{CudaTensor, Gpu, byte_count};
use crate::{DType, Result};

impl Gpu {
    /// The same GPU with another stream.
    ///
    /// # Safety
    /// `stream` must be a `CUstream` of this GPU's primary context, and outlive its tensors.
    pub unsafe fn with_stream(self, stream: *mut c_void) -> Self {
        // SAFETY: the caller vouches for it.
        Self(unsafe { self.0.with_raw(stream as usize) })
    }

    /// A tensor over memory that another library has allocated, and will free.
    ///
    /// # Safety
    /// `address` must be that of so many values on this GPU, aligned to their type. They must stay
    /// until the stream has passed all work on the tensor.
    pub unsafe fn wrap(self, address: u64, dtype: DType, shape: &[usize]) -> Result<CudaTensor> {
        let bytes = byte_count(dtype, shape)?;
        // SAFETY: the caller vouches for it.
        let span = unsafe { Span::new(self.0, address, bytes) };
        Ok(CudaTensor { span, dtype, shape: shape.to_vec(), _memory: None })
    }
}
