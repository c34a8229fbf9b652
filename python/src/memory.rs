//! A torch tensor's memory as a slice, with no copy and no link to any version of torch.

use bytemuck::Pod;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{Borrowed, intern};

/// The bytes of a contiguous tensor on the CPU, for the length of one call.
///
/// As with torch's own operators, other threads must leave the tensor alone meanwhile.
pub(crate) struct Memory {
    address: usize,
    bytes: usize,
    _tensor: Py<PyAny>,
}

impl<'py> FromPyObject<'_, 'py> for Memory {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let bytes = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        let is_plain = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?;
        if !is_plain || (address == 0 && bytes > 0) {
            return Err(PyValueError::new_err(
                "expected a contiguous tensor with values on the CPU",
            ));
        }
        Ok(Self { address, bytes, _tensor: tensor.to_owned().unbind() })
    }
}

impl Memory {
    fn raw<T: Pod>(&self) -> PyResult<*mut [T]> {
        let start = if self.bytes == 0 { std::ptr::dangling_mut() } else { self.address as *mut T };
        if !(start.is_aligned() && self.bytes.is_multiple_of(size_of::<T>())) {
            return Err(PyValueError::new_err("the tensor's memory is not aligned; pass a clone"));
        }
        Ok(std::ptr::slice_from_raw_parts_mut(start, self.bytes / size_of::<T>()))
    }

    pub(crate) fn values<T: Pod>(&self) -> PyResult<&[T]> {
        // SAFETY: the tensor owns these aligned bytes and is kept alive, and any bytes are a `Pod`.
        self.raw().map(|raw| unsafe { &*raw })
    }

    pub(crate) fn values_mut<T: Pod>(&mut self) -> PyResult<&mut [T]> {
        // SAFETY: as above, and the package never passes a tensor as both input and output.
        self.raw().map(|raw| unsafe { &mut *raw })
    }
}

/// Hands back to the kernel what the tables took before they moved, which glibc would keep.
#[pyfunction]
pub(crate) fn keep_only_used_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it frees only unused pages, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
